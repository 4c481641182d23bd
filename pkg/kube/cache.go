package kube

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
)

// A Cache follows the objects of one kind, for a job that needs all of them in view.
type Cache[Object runtime.Object] struct {
	store    cache.Store
	informer cache.Controller
}

// Cache makes a Cache, which is empty until it runs. It keeps what trim leaves of each object, which must include
// the name and namespace. If added is not nil, it is called for each new object.
func (r Resource[Object, List]) Cache(trim func(Object) Object, added func()) *Cache[Object] {
	handler := cache.ResourceEventHandlerFuncs{}
	if added != nil {
		handler.AddFunc = func(any) { added() }
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: r.listWatch("", ""),
		ObjectType:    r.newObject(),
		Handler:       handler,
		Transform: func(object any) (any, error) {
			if whole, ok := object.(Object); ok {
				return dropManagedFields(trim(whole))
			}
			return object, nil
		},
	})
	return &Cache[Object]{store: store, informer: informer}
}

// Run follows the objects until ctx ends. It waits out an API server that is away.
func (c *Cache[Object]) Run(ctx context.Context) { c.informer.RunWithContext(ctx) }

// HasSynced reports whether the first list has arrived.
func (c *Cache[Object]) HasSynced() bool { return c.informer.HasSynced() }

// List gives the objects in no order. Callers must not change them.
func (c *Cache[Object]) List() []Object { return objectsOf[Object](c.store) }

func objectsOf[Object any](store cache.Store) (objects []Object) {
	for _, item := range store.List() {
		if object, ok := item.(Object); ok {
			objects = append(objects, object)
		}
	}
	return objects
}
