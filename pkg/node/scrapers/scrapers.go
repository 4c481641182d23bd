// Package scrapers decides who may see the names of claims in a node's metrics: those who may get the API server's
// own /metrics, as the usual installations of Prometheus may.
//
// A pod is known by its address, so it sends no credential over plain HTTP to a node that may have been taken over.
// A scraper with no address of its own sends a token for Audience, which the API server accepts for nothing else.
package scrapers

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Audience is that of the tokens that count.
const Audience = volume.DriverName

const (
	requiredPath  = "/metrics"
	reviewTimeout = 3 * time.Second // well within a scrape's
	grantTTL      = 5 * time.Minute
	// A refusal is remembered so that no pod can have the node flood the API server.
	refusalTTL = 10 * time.Second
)

// A grant belongs to a connection, because an address can pass to another pod. HTTP/1 uses it for one request at a
// time.
type grant struct {
	token string
	at    time.Time // zero if there is none
}

type grantKey struct{}

// ConnContext is for the http.Server. Without it every request costs a review.
func ConnContext(ctx context.Context, _ net.Conn) context.Context {
	return context.WithValue(ctx, grantKey{}, &grant{})
}

// Authorizer asks the API server about scrapers.
type Authorizer struct {
	client    *kube.Client
	reviewing sync.Mutex
	refused   *cache.Expiring // of callers
}

type caller struct {
	address  string
	hasToken bool
}

// NewAuthorizer makes an Authorizer.
func NewAuthorizer(client *kube.Client) *Authorizer {
	return &Authorizer{client: client, refused: cache.NewExpiring()}
}

// Allows reports whether a request may see claims. While the API server is away, a connection keeps its last answer.
func (a *Authorizer) Allows(r *http.Request) bool {
	held, kept := r.Context().Value(grantKey{}).(*grant)
	if !kept {
		held = &grant{}
	}
	if token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "); token != held.token {
		*held = grant{token: token}
	}
	if time.Since(held.at) < grantTTL {
		return true
	}
	address, _, _ := net.SplitHostPort(r.RemoteAddr)
	from := caller{address, held.token != ""}
	// A caller who hangs up must not cut a review short, and so escape the memory of its refusal.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), reviewTimeout)
	defer cancel()
	a.reviewing.Lock()
	defer a.reviewing.Unlock()
	if _, refused := a.refused.Get(from); refused && held.at.IsZero() {
		return false
	}
	allowed, err := a.review(ctx, address, held.token)
	switch {
	case err != nil:
		klog.ErrorS(err, "Cannot tell whether a scraper may see claims", "address", address)
	case allowed:
		held.at = time.Now()
		return true
	default:
		held.at = time.Time{}
	}
	a.refused.Set(from, nil, refusalTTL)
	return !held.at.IsZero()
}

func (a *Authorizer) review(ctx context.Context, address, token string) (bool, error) {
	if token != "" {
		user, err := a.client.Authenticate(ctx, token, Audience)
		if err != nil {
			return false, err
		}
		if user != nil {
			return a.client.MayGet(ctx, *user, requiredPath)
		}
	}
	pod, err := a.podAt(ctx, address)
	if pod == nil {
		return false, err
	}
	return a.client.MayGet(ctx, kube.ServiceAccount(pod.Namespace, pod.Spec.ServiceAccountName), requiredPath)
}

// podAt gives nil unless an address is one pod's alone. A node's is not: other pods' traffic may be masqueraded to it.
func (a *Authorizer) podAt(ctx context.Context, address string) (*corev1.Pod, error) {
	pods, err := a.client.Pods(kube.AllNamespaces).List(ctx, metav1.ListOptions{
		FieldSelector: "status.phase!=Succeeded,status.phase!=Failed,status.podIP=" + address, ResourceVersion: "0",
	})
	if err != nil || len(pods.Items) != 1 {
		return nil, err
	}
	// A pod that is being deleted may have given its address back.
	if pod := &pods.Items[0]; !pod.Spec.HostNetwork && pod.DeletionTimestamp == nil {
		return pod, nil
	}
	return nil, nil
}
