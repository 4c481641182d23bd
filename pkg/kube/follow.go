package kube

import (
	"context"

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
		s.Changed(object, deleted)
	}
	return nil
}

func (s followerStore[Object]) Replace(items []any, _ string) error {
	objects := make([]Object, 0, len(items))
	for _, item := range items {
		if object, ok := item.(Object); ok {
			objects = append(objects, object)
		}
	}
	s.Listed(objects)
	return nil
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
