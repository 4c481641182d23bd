package kube

import (
	"context"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
)

// A Subset follows the objects of one kind and keeps a few of them, whole. The rest cost no memory.
type Subset[Object runtime.Object] struct {
	store     cache.Store // in memory, so it cannot fail
	reflector *cache.Reflector
	synced    atomic.Bool
}

// Subset makes a Subset of the objects that a field selector selects and keep accepts. It is empty until it runs.
func (r Resource[Object, List]) Subset(fields string, keep func(Object) bool) *Subset[Object] {
	s := &Subset[Object]{store: cache.NewStore(cache.MetaNamespaceKeyFunc)}
	s.reflector = cache.NewReflector(r.listWatch("", fields), r.newObject(), followerStore[Object]{
		Listed: func(objects []Object) {
			var kept []any
			for _, object := range objects {
				if keep(object) {
					kept = append(kept, object)
				}
			}
			_ = s.store.Replace(kept, "")
			s.synced.Store(true)
		},
		Changed: func(object Object, deleted bool) {
			if deleted || !keep(object) {
				_ = s.store.Delete(object)
			} else {
				_ = s.store.Update(object)
			}
		},
	}, 0)
	return s
}

// Run follows the objects until ctx ends. It waits out an API server that is away.
func (s *Subset[Object]) Run(ctx context.Context) { s.reflector.RunWithContext(ctx) }

// HasSynced reports whether the first list has arrived.
func (s *Subset[Object]) HasSynced() bool { return s.synced.Load() }

// Get gives an object, or nil. Callers must not change it.
func (s *Subset[Object]) Get(namespace, name string) Object {
	item, _, _ := s.store.GetByKey(cache.NewObjectName(namespace, name).String())
	object, _ := item.(Object)
	return object
}

// List gives the objects in no order. Callers must not change them.
func (s *Subset[Object]) List() []Object { return objectsOf[Object](s.store) }
