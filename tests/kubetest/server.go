package kubetest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// Server is an API server in memory, for any kind. It has resource versions, finalizers, selectors and watches, and
// none of Kubernetes' validation or controllers.
type Server struct {
	// Client and Config reach it.
	Client *kube.Client
	Config *rest.Config

	t       testing.TB
	mu      sync.Mutex
	objects map[key]*unstructured.Unstructured
	changes []change // each one's resource version is its index plus one
}

type key struct{ resource, namespace, name string }

type change struct {
	Type   string                     `json:"type"`
	Object *unstructured.Unstructured `json:"object"`
	key    key
}

// NewServer serves these objects until the test ends.
func NewServer(t testing.TB, objects ...runtime.Object) *Server {
	t.Helper()
	s := &Server{t: t, objects: map[key]*unstructured.Unstructured{}}
	s.Config = config(t, s)
	s.Client = client(t, s.Config)
	s.Put(objects...)
	return s
}

// Put adds or replaces objects as they are.
func (s *Server) Put(objects ...runtime.Object) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, object := range objects {
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
		if err != nil {
			s.t.Fatal(err)
		}
		u, goType := &unstructured.Unstructured{Object: content}, reflect.TypeOf(object).Elem()
		u.SetKind(goType.Name())
		u.SetAPIVersion(apiVersions[path.Base(path.Dir(goType.PkgPath()))])
		plural, _ := meta.UnsafeGuessKindToResource(u.GroupVersionKind())
		s.store(key{plural.Resource, u.GetNamespace(), u.GetName()}, u)
	}
}

// apiVersions is by the folder above a type's package.
var apiVersions = map[string]string{
	"core": "v1", "apps": "apps/v1", "batch": "batch/v1", "storage": "storage.k8s.io/v1",
	"volumesnapshot": "snapshot.storage.k8s.io/v1", "api": v1alpha1.GroupVersion.String(),
}

func (s *Server) store(k key, object *unstructured.Unstructured) {
	object.SetResourceVersion(strconv.Itoa(len(s.changes) + 1))
	kind := "MODIFIED"
	if s.objects[k] == nil {
		kind = "ADDED"
	}
	s.objects[k] = object
	if object.GetDeletionTimestamp() != nil && len(object.GetFinalizers()) == 0 && kind != "ADDED" {
		kind = "DELETED"
		delete(s.objects, k)
	}
	s.changes = append(s.changes, change{kind, object, k})
}

var objectPath = regexp.MustCompile(
	`^/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(/status)?$`)

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	parts := objectPath.FindStringSubmatch(r.URL.Path)
	if parts == nil || r.URL.Query().Has("sendInitialEvents") { // clients then list first
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	k := key{parts[2], parts[1], parts[3]}
	if r.URL.Query().Has("watch") {
		s.watch(w, r, k)
		return
	}
	answer, refusal := s.handle(r, k)
	if refusal != nil {
		refusal.ErrStatus.Kind, refusal.ErrStatus.APIVersion = "Status", "v1"
		w.WriteHeader(int(refusal.ErrStatus.Code))
		answer = refusal.ErrStatus
	}
	_ = json.NewEncoder(w).Encode(answer) // the client reports a broken answer
}

func (s *Server) handle(r *http.Request, k key) (any, *apierrors.StatusError) {
	body, _ := io.ReadAll(r.Body) // a short one does not parse
	s.mu.Lock()
	defer s.mu.Unlock()
	sent, resource := &unstructured.Unstructured{}, schema.GroupResource{Resource: k.resource}
	if r.Method == http.MethodPost && sent.UnmarshalJSON(body) == nil {
		k.name = sent.GetName()
		if s.objects[k] != nil {
			return nil, apierrors.NewAlreadyExists(resource, k.name)
		}
		sent.SetNamespace(k.namespace)
		sent.SetUID(types.UID(fmt.Sprint("uid-", len(s.changes))))
		sent.SetCreationTimestamp(metav1.Now())
		s.store(k, sent)
		return sent, nil
	}
	if k.name == "" {
		return s.list(r, k), nil
	}
	stored := s.objects[k]
	if stored == nil {
		return nil, apierrors.NewNotFound(resource, k.name)
	}
	var err error
	switch r.Method {
	case http.MethodGet:
		return stored, nil
	case http.MethodDelete:
		sent = stored.DeepCopy()
		sent.SetDeletionTimestamp(new(metav1.Now()))
	case http.MethodPatch:
		body, err = patched(stored, body, types.PatchType(r.Header.Get("Content-Type")))
		fallthrough
	default:
		err = cmp.Or(err, sent.UnmarshalJSON(body))
	}
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	if sent.GetResourceVersion() != stored.GetResourceVersion() {
		return nil, apierrors.NewConflict(resource, k.name, errors.New("the object has been modified"))
	}
	s.store(k, sent)
	return sent, nil
}

func patched(object *unstructured.Unstructured, patch []byte, kind types.PatchType) ([]byte, error) {
	text, err := object.MarshalJSON()
	if err != nil || kind != types.JSONPatchType {
		return jsonpatch.MergePatch(text, patch)
	}
	operations, err := jsonpatch.DecodePatch(patch)
	if err != nil {
		return nil, err
	}
	return operations.Apply(text)
}

func (s *Server) list(r *http.Request, wanted key) map[string]any {
	items := []*unstructured.Unstructured{}
	for k, object := range s.objects {
		if selects(r, wanted, k, object) {
			items = append(items, object)
		}
	}
	slices.SortFunc(items, func(a, b *unstructured.Unstructured) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	return map[string]any{"metadata": metav1.ListMeta{ResourceVersion: strconv.Itoa(len(s.changes))}, "items": items}
}

func (s *Server) watch(w http.ResponseWriter, r *http.Request, wanted key) {
	seen, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	_ = wait.PollUntilContextCancel(r.Context(), 5*time.Millisecond, true, func(context.Context) (bool, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for ; seen < len(s.changes); seen++ {
			if c := s.changes[seen]; selects(r, wanted, c.key, c.Object) {
				_ = json.NewEncoder(w).Encode(c) // the flush fails too
			}
		}
		return false, http.NewResponseController(w).Flush()
	})
}

func selects(r *http.Request, wanted, k key, object *unstructured.Unstructured) bool {
	byLabel, _ := labels.Parse(r.URL.Query().Get("labelSelector"))
	byField, values := fields.ParseSelectorOrDie(r.URL.Query().Get("fieldSelector")), fields.Set{}
	for _, requirement := range byField.Requirements() {
		values[requirement.Field], _, _ = unstructured.NestedString(object.Object,
			strings.Split(requirement.Field, ".")...)
	}
	return k.resource == wanted.resource && (wanted.namespace == "" || k.namespace == wanted.namespace) &&
		byLabel.Matches(labels.Set(object.GetLabels())) && byField.Matches(values)
}
