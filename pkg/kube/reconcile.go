package kube

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

const (
	workers          = 4
	reconcileTimeout = 30 * time.Second
	minRetryDelay    = 200 * time.Millisecond
)

// ErrWaiting has a Reconciler called again with back-off, and is not logged.
var ErrWaiting = errors.New("waiting")

// WaitIfStale gives ErrWaiting for an error that IsStale, and otherwise err.
func WaitIfStale(err error) error {
	if IsStale(err) {
		return ErrWaiting
	}
	return err
}

// A Reconciler does one job for each object of a kind.
type Reconciler[Object runtime.Object] struct {
	Job            string // for the log, as in "route snapshots"
	Labels, Fields string // selectors; empty for all objects
	// Reconcile runs when an object is first seen or has changed, and again after it has failed.
	// It never runs twice at once for one object, and must not change the object that it is given.
	Reconcile func(context.Context, Object) error
	// Gone, if set, runs in its place once the object has been deleted.
	Gone func() error
	// SlowestRetry bounds the back-off. The default is a minute.
	SlowestRetry time.Duration
}

// Run watches the objects and reconciles them until ctx ends. It waits out an API server that is away.
func (r Resource[Object, List]) Run(ctx context.Context, reconciler Reconciler[Object]) {
	maxRetryDelay := cmp.Or(reconciler.SlowestRetry, time.Minute)
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](minRetryDelay, maxRetryDelay)
	queue := workqueue.NewTypedRateLimitingQueue(backoff)
	enqueue := func(object any) {
		if key, err := cache.DeletionHandlingMetaNamespaceKeyFunc(object); err == nil {
			queue.Add(key)
		}
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: r.listWatch(reconciler.Labels, reconciler.Fields),
		ObjectType:    r.newObject(),
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc: enqueue, DeleteFunc: enqueue, UpdateFunc: func(_, object any) { enqueue(object) },
		},
		Transform: func(object any) (any, error) {
			if meta, ok := object.(metav1.Object); ok {
				meta.SetManagedFields(nil)
			}
			return object, nil
		},
	})
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for reconciler.next(ctx, queue, store) {
			}
		})
	}
	informer.RunWithContext(ctx)
	queue.ShutDown()
	running.Wait()
}

func (r Reconciler[Object]) next(
	ctx context.Context, queue workqueue.TypedRateLimitingInterface[string], store cache.Store,
) bool {
	key, stopped := queue.Get()
	if stopped {
		return false
	}
	defer queue.Done(key)
	ctx, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	cached, _, _ := store.GetByKey(key) // a store in memory cannot fail
	var err error
	if object, exists := cached.(Object); exists {
		err = r.Reconcile(ctx, object)
	} else if r.Gone != nil {
		err = r.Gone()
	}
	if err != nil {
		if !errors.Is(err, ErrWaiting) {
			klog.ErrorS(err, "Will try again", "job", r.Job, "object", key)
		}
		queue.AddRateLimited(key)
		return true
	}
	queue.Forget(key)
	return true
}

func (r Resource[Object, List]) listWatch(labels, fields string) *cache.ListWatch {
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.LabelSelector, options.FieldSelector = labels, fields
			return r.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector, options.FieldSelector, options.Watch = labels, fields, true
			return r.selecting(options).Watch(ctx)
		},
	}
}
