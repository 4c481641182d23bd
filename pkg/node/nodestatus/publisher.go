// Package nodestatus writes a node's LocalPathNode, merging the status that each part of the driver reports.
package nodestatus

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

const (
	writeTimeout  = 10 * time.Second
	retryInterval = time.Second
)

// Publisher writes a node's status when it changes, and again if the object is deleted. It is safe for concurrent use.
type Publisher struct {
	client  *kube.Client
	node    string
	changed chan struct{}
	writing sync.Mutex // before mu

	mu     sync.Mutex
	wanted v1alpha1.LocalPathNodeStatus
	stored *v1alpha1.LocalPathNodeStatus // nil if that is not known
}

// New makes a Publisher, which writes nothing until it runs.
func New(client *kube.Client, node string, initial v1alpha1.LocalPathNodeStatus) *Publisher {
	return &Publisher{client: client, node: node, wanted: initial, changed: make(chan struct{}, 1)}
}

// Update changes the status, and does not wait for the write.
func (p *Publisher) Update(change func(*v1alpha1.LocalPathNodeStatus)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.wanted)
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

// Run publishes until ctx ends. It waits out an API server that is away.
func (p *Publisher) Run(ctx context.Context) {
	var watching sync.WaitGroup
	defer watching.Wait()
	forget := func() { p.Update(func(*v1alpha1.LocalPathNodeStatus) { p.stored = nil }) }
	watching.Go(func() {
		p.client.LocalPathNodes().Follow(ctx, kube.Follower[*v1alpha1.LocalPathNode]{
			Fields: fields.OneTermEqualSelector("metadata.name", p.node).String(),
			Listed: func([]*v1alpha1.LocalPathNode) { forget() },
			Changed: func(_ *v1alpha1.LocalPathNode, deleted bool) {
				if deleted {
					forget()
				}
			},
		})
	})
	logging := rate.Sometimes{Interval: time.Minute}
	for {
		var retry <-chan time.Time
		if err := p.publish(ctx); err != nil {
			logging.Do(func() { klog.ErrorS(err, "Cannot publish this node's status yet") })
			retry = time.After(retryInterval)
		}
		select {
		case <-ctx.Done():
			return
		case <-p.changed:
		case <-retry:
		}
	}
}

// Flush writes the status now, also after Run has ended.
func (p *Publisher) Flush(ctx context.Context) error { return p.publish(ctx) }

func (p *Publisher) publish(ctx context.Context) (err error) {
	p.writing.Lock()
	defer p.writing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	p.mu.Lock()
	wanted, stored := p.wanted.DeepCopy(), p.stored
	p.stored = wanted
	p.mu.Unlock()
	defer func() {
		if err != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.stored = nil
		}
	}()
	if stored == nil {
		if stored, err = p.getOrCreate(ctx); err != nil {
			return err
		}
	}
	if wanted.KeptData == nil { // until this driver has read its disks, other nodes go by what the last one said
		wanted.KeptData, wanted.Conditions = stored.KeptData, stored.Conditions
		wanted.Disks, wanted.DisksOnline, wanted.Shares = stored.Disks, stored.DisksOnline, stored.Shares
	}
	if equality.Semantic.DeepEqual(wanted, stored) {
		return nil
	}
	return p.client.LocalPathNodes().SetStatus(ctx, p.node, wanted)
}

// getOrCreate makes the Node the owner, so that the object goes with it.
func (p *Publisher) getOrCreate(ctx context.Context) (*v1alpha1.LocalPathNodeStatus, error) {
	found, err := p.client.LocalPathNodes().Get(ctx, p.node)
	if !apierrors.IsNotFound(err) {
		return &found.Status, err
	}
	node, err := p.client.Nodes().Get(ctx, p.node)
	if err != nil {
		return nil, err
	}
	made := &v1alpha1.LocalPathNode{ObjectMeta: metav1.ObjectMeta{
		Name:            node.Name,
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}},
	}}
	return &made.Status, p.client.LocalPathNodes().Create(ctx, made)
}
