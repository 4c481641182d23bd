package kube

import (
	"context"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
)

// A Follower hears of every change to the objects of a kind, in order. Unlike a Cache it keeps none of them.
// Its functions must be quick.
type Follower[Object runtime.Object] struct {
	Labels, Fields string // selectors; empty for all objects
	// Listed is given all objects at the start, and again whenever changes may have been missed.
	Listed  func([]Object)
	Changed func(object Object, deleted bool)

	trim func(Object) Object
}

// Follow serves a Follower until ctx ends. It waits out an API server that is away.
func (r Resource[Object, List]) Follow(ctx context.Context, follower Follower[Object]) {
	store := followerStore[Object](follower)
	cache.NewReflector(r.listWatch(follower.Labels, follower.Fields), r.newObject(), store, 0).RunWithContext(ctx)
}

type followerStore[Object runtime.Object] Follower[Object]

func (s followerStore[Object]) Add(item any) error    { return s.change(item, false) }
func (s followerStore[Object]) Update(item any) error { return s.change(item, false) }
func (s followerStore[Object]) Delete(item any) error { return s.change(item, true) }
func (s followerStore[Object]) Resync() error         { return nil }

func (s followerStore[Object]) change(item any, deleted bool) error {
	if object, ok := item.(Object); ok {
		s.Changed(s.trimmed(object), deleted)
	}
	return nil
}

func (s followerStore[Object]) Replace(items []any, _ string) error {
	objects := objectsOf[Object](items)
	for i := range objects {
		objects[i] = s.trimmed(objects[i])
	}
	s.Listed(objects)
	return nil
}

// Transformer has the reflector trim a list as it streams in, so that it never holds all the objects whole.
func (s followerStore[Object]) Transformer() cache.TransformFunc {
	return func(item any) (any, error) {
		if object, ok := item.(Object); ok {
			return s.trimmed(object), nil
		}
		return item, nil
	}
}

func (s followerStore[Object]) trimmed(object Object) Object {
	if s.trim == nil {
		return object
	}
	return s.trim(object)
}

func objectsOf[Object any](items []any) []Object {
	objects := make([]Object, 0, len(items))
	for _, item := range items {
		if object, ok := item.(Object); ok {
			objects = append(objects, object)
		}
	}
	return objects
}

// OnEach is a Follower that passes on each object that is listed, added or changed.
func OnEach[Object runtime.Object](changed func(Object)) Follower[Object] {
	return Follower[Object]{
		Listed: func(objects []Object) {
			for _, object := range objects {
				changed(object)
			}
		},
		Changed: func(object Object, deleted bool) {
			if !deleted {
				changed(object)
			}
		},
	}
}

// CacheOptions say what a Cache holds. By default that is every object, whole.
type CacheOptions[Object runtime.Object] struct {
	Fields string              // a selector
	Keep   func(Object) bool   // the objects that it refuses cost no memory
	Trim   func(Object) Object // must leave the name and namespace, and change nothing the second time
	Added  func()              // is called when the Cache may have gained an object
}

// A Cache holds objects of one kind in memory. Callers must not change the objects that it gives.
type Cache[Object runtime.Object] struct {
	options CacheOptions[Object]
	follow  func(context.Context, Follower[Object])
	store   cache.Store // in memory, so it cannot fail
	synced  atomic.Bool
}

// Cache makes a Cache, which is empty until it runs.
func (r Resource[Object, List]) Cache(options CacheOptions[Object]) *Cache[Object] {
	return &Cache[Object]{options: options, follow: r.Follow, store: cache.NewStore(cache.MetaNamespaceKeyFunc)}
}

// Run fills the Cache until ctx ends. The other followers share its watch, and also see what it does not keep.
func (c *Cache[Object]) Run(ctx context.Context, others ...Follower[Object]) {
	c.follow(ctx, Follower[Object]{
		Fields: c.options.Fields, trim: c.options.Trim,
		Listed: func(objects []Object) {
			c.replace(objects)
			for _, other := range others {
				other.Listed(objects)
			}
		},
		Changed: func(object Object, deleted bool) {
			c.change(object, deleted)
			for _, other := range others {
				other.Changed(object, deleted)
			}
		},
	})
}

func (c *Cache[Object]) keeps(object Object) bool {
	return c.options.Keep == nil || c.options.Keep(object)
}

func (c *Cache[Object]) replace(objects []Object) {
	var kept []any
	for _, object := range objects {
		if c.keeps(object) {
			kept = append(kept, object)
		}
	}
	_ = c.store.Replace(kept, "")
	c.synced.Store(true)
	if c.options.Added != nil {
		c.options.Added()
	}
}

func (c *Cache[Object]) change(object Object, deleted bool) {
	if deleted || !c.keeps(object) {
		_ = c.store.Delete(object)
		return
	}
	_, known, _ := c.store.Get(object)
	_ = c.store.Update(object)
	if !known && c.options.Added != nil {
		c.options.Added()
	}
}

// HasSynced reports whether the first list has arrived.
func (c *Cache[Object]) HasSynced() bool { return c.synced.Load() }

// Get gives an object, or nil.
func (c *Cache[Object]) Get(namespace, name string) Object {
	item, _, _ := c.store.GetByKey(cache.NewObjectName(namespace, name).String())
	object, _ := item.(Object)
	return object
}

// List gives the objects in no order.
func (c *Cache[Object]) List() []Object { return objectsOf[Object](c.store.List()) }
