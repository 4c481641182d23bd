package copyin

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

const (
	sharedClass       = "all-nodes"
	otherDriver       = "other.example.com"
	attacherFinalizer = "external-attacher/other-example-com"
)

// world is a cluster with another driver, and one app that writes to its claims all the time. Its controllers take one
// step after each of the plugin's requests. A volume's content is the count of the app's writes that it holds.
type world struct {
	t      *testing.T
	server *kubetest.Server
	api    *kube.Client
	kube   kubernetes.Interface
	app    *corev1.Pod // as its controller makes it; nil if it has none

	mu      sync.Mutex
	calm    bool           // the last step changed no object, and nothing has since
	content map[string]int // by handle
	written int
	// mounts are the app's. They outlast its pod by some answers of the node, as with no grace period.
	mounts     []string
	lingering  int
	mayLose    bool                   // the user has asked for the old content
	copyError  string                 // ends each pass that writes
	checkError string                 // ends each that does not
	staged     func(node string) bool // nil if no node has a volume staged
	protected  bool                   // evictions are refused
	evictions  int

	withoutShare, lost string // nodes
}

type transport func(*http.Request) *http.Response

func (t transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Body == nil {
		r.Body = http.NoBody
	}
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	return t(r), nil
}

func connect(t *testing.T, serve transport) (*kube.Client, kubernetes.Interface) {
	config := rest.Config{
		Host: "http://cluster.invalid", QPS: -1, Transport: serve,
		ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	}
	api, err := kube.New(config)
	if err != nil {
		t.Fatal(err)
	}
	return api, kubernetes.NewForConfigOrDie(&config)
}

func answer(status metav1.Status) *http.Response {
	status.Kind, status.APIVersion = "Status", "v1"
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	w.WriteHeader(int(status.Code))
	_ = json.NewEncoder(w).Encode(status)
	return w.Result()
}

func (w *world) serve(r *http.Request) *http.Response {
	w.calm = w.calm && r.Method == http.MethodGet
	recorder := httptest.NewRecorder()
	w.server.ServeHTTP(recorder, r)
	return recorder.Result()
}

// inWorld runs a test on a simulated clock, with an app that has these claims on node1.
func inWorld(t *testing.T, names []string, test func(*world)) {
	server := kubetest.NewServer(t)
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, server: server, content: map[string]int{}}
		w.api, w.kube = connect(t, w.serve)
		w.app = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: "db-0", Labels: map[string]string{"app": "db"},
			OwnerReferences: []metav1.OwnerReference{{Kind: "StatefulSet", Name: "db", Controller: new(true)}},
		}}
		for _, name := range []string{"node1", "node2"} {
			server.Put(&corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{volume.TopologyKey: name}},
				Status: corev1.NodeStatus{
					Conditions:  []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
					Allocatable: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("10")},
				},
			}, &storagev1.CSINode{
				ObjectMeta: metav1.ObjectMeta{Name: name},
				Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: otherDriver}}},
			})
		}
		for _, name := range []string{"ours", sharedClass} {
			server.Put(&storagev1.StorageClass{
				ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: volume.DriverName,
			})
		}
		server.Put(&corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: inventory.ConfigMapName},
			Data: map[string]string{inventory.ConfigKey: `{"storageClassConfigs": {
				"ours": {"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/disk"]}]},
				"all-nodes": {"sharedFileSystemPath": "/share"}}}`},
		})
		for _, name := range names {
			w.addClaim(name)
			w.app.Spec.Volumes = append(w.app.Spec.Volumes, claimVolume(name))
		}
		w.settle()
		test(w)
	})
}

func claimVolume(name string) corev1.Volume {
	return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
	}}
}

func (w *world) addClaim(name string) {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, StorageClassName: new("other"),
			Resources: corev1.VolumeResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
			},
		},
	}
	claim.Status.Capacity = claim.Spec.Resources.Requests
	w.provision(claim, otherDriver)
	w.server.Put(claim)
	w.calm = false
}

func (w *world) provision(claim *corev1.PersistentVolumeClaim, driver string) {
	name := claims.VolumeName(claim)
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{provisionedBy: driver}},
		Spec: corev1.PersistentVolumeSpec{
			AccessModes: claim.Spec.AccessModes, Capacity: claim.Spec.Resources.Requests,
			StorageClassName: *claim.Spec.StorageClassName, PersistentVolumeReclaimPolicy: erase,
			ClaimRef: claimRef(claims.Key(claim), claim.UID), VolumeMode: claim.Spec.VolumeMode,
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name},
			},
		},
	}
	if node := claim.Annotations[pvinfo.SelectedNode]; node != "" && pv.Spec.StorageClassName != sharedClass {
		pv.Spec.NodeAffinity = pvinfo.Affinity(node)
	}
	w.must(w.api.Volumes().Create(context.Background(), pv))
	w.content[name], claim.Spec.VolumeName = 0, name
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Error(err)
	}
}

// objects is one reading of the world.
type objects struct {
	pvs    []corev1.PersistentVolume
	claims []corev1.PersistentVolumeClaim
	pods   []corev1.Pod
}

func (w *world) read() objects {
	ctx, all := context.Background(), metav1.ListOptions{}
	pvs, pvErr := w.api.Volumes().List(ctx, all)
	pvcs, claimErr := w.api.Claims(kube.AllNamespaces).List(ctx, all)
	pods, podErr := w.api.Pods(kube.AllNamespaces).List(ctx, all)
	w.must(cmp.Or(pvErr, claimErr, podErr))
	return objects{pvs.Items, pvcs.Items, pods.Items}
}

func find[T any, P interface {
	*T
	metav1.Object
}](all []T, namespace, name string) P {
	for i := range all {
		if object := P(&all[i]); object.GetNamespace() == namespace && object.GetName() == name {
			return object
		}
	}
	return nil
}

// mountable gives a pod's PVs, or nil if a kubelet would refuse one.
func (o objects) mountable(pod *corev1.Pod) (pvs []*corev1.PersistentVolume) {
	for _, v := range pod.Spec.Volumes {
		claim := find(o.claims, pod.Namespace, v.PersistentVolumeClaim.ClaimName)
		if claim == nil || claim.Status.Phase != corev1.ClaimBound {
			return nil
		}
		pv := find(o.pvs, "", claim.Spec.VolumeName)
		if pv == nil || pv.Spec.ClaimRef.UID != claim.UID {
			return nil
		}
		pvs = append(pvs, pv)
	}
	return pvs
}

func (w *world) settle() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.step(); !w.calm || w.lingering > 0; w.step() {
		w.linger()
	}
}

func (w *world) linger() {
	if w.lingering > 0 {
		w.write()
		if w.lingering--; w.lingering == 0 {
			w.mounts, w.calm = nil, false
		}
	}
}

func (w *world) write() {
	if len(w.mounts) > 0 {
		w.written++
	}
	for _, handle := range w.mounts {
		w.content[handle]++
	}
}

func (w *world) step() {
	if w.write(); w.calm {
		return
	}
	w.calm = true
	o := w.read()
	for i := range o.pods {
		w.stepPod(o, &o.pods[i])
	}
	if w.app != nil && find(o.pods, "shop", w.app.Name) == nil {
		w.must(w.api.Pods("shop").Create(context.Background(), w.app))
	}
	for i := range o.claims {
		w.stepClaim(o, &o.claims[i])
	}
	attached := w.stepAttachments(o)
	for i := range o.pvs {
		w.stepPV(o, &o.pvs[i], attached[o.pvs[i].Name])
	}
}

func (w *world) stepPod(o objects, pod *corev1.Pod) {
	pvs, isCopier := o.mountable(pod), pod.Namespace == v1alpha1.Namespace
	if pod.Status.Phase != "" || pvs == nil || !isCopier && w.lingering > 0 {
		return
	}
	pod.Spec.NodeName = cmp.Or(pod.Spec.NodeName, pvinfo.PinnedTo(pvs[0]), "node1")
	if pod.Spec.NodeName == w.lost && pvinfo.Pinned(pvs[0]) {
		return
	} else if pod.Spec.NodeName == w.lost {
		pod.Spec.NodeName = "node2"
	}
	pod.Status = corev1.PodStatus{
		Phase:             corev1.PodRunning,
		Conditions:        []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		ContainerStatuses: driverPod().Status.ContainerStatuses,
	}
	w.must(w.api.Pods(pod.Namespace).Update(context.Background(), pod))
	if isCopier || w.app == nil || pod.Name != w.app.Name {
		return
	}
	for _, pv := range pvs {
		handle := pv.Spec.CSI.VolumeHandle
		if has, exists := w.content[handle]; !exists || has != w.written && !w.mayLose {
			w.t.Errorf("the app starts on %s, which has %d of its %d writes", handle, has, w.written)
		}
		w.mounts = append(w.mounts, handle)
	}
}

func (w *world) stepClaim(o objects, claim *corev1.PersistentVolumeClaim) {
	phase := corev1.ClaimPending
	switch pv := find(o.pvs, "", claim.Spec.VolumeName); {
	case claim.Spec.VolumeName == "":
		w.provision(claim, volume.DriverName)
	case pv != nil && pv.Spec.ClaimRef.UID == claim.UID:
		phase = corev1.ClaimBound
	case claim.Status.Phase == corev1.ClaimBound || claim.Status.Phase == corev1.ClaimLost:
		phase = corev1.ClaimLost
	}
	if phase != claim.Status.Phase {
		claim.Status.Phase = phase
		w.must(w.api.Claims(claim.Namespace).Update(context.Background(), claim))
	}
}

// stepAttachments gives the PVs that attachments name. Each keeps the name that it began with.
func (w *world) stepAttachments(o objects) (named map[string]bool) {
	ctx, attachments := context.Background(), w.kube.StorageV1().VolumeAttachments()
	wanted, nodes, named := map[string]string{}, map[string]string{}, map[string]bool{}
	for _, handle := range w.mounts {
		wanted[handle] = ""
	}
	for i := range o.pods {
		for _, pv := range o.mountable(&o.pods[i]) {
			if pvinfo.ID(pv) == "" && o.pods[i].Spec.NodeName != "" {
				wanted[pv.Spec.CSI.VolumeHandle], nodes[pv.Name] = pv.Name, o.pods[i].Spec.NodeName
			}
		}
	}
	list, err := attachments.List(ctx, metav1.ListOptions{})
	w.must(err)
	for _, a := range list.Items {
		name := *a.Spec.Source.PersistentVolumeName
		named[name] = true
		if pv := find(o.pvs, "", name); pv == nil || pv.DeletionTimestamp != nil || pv.Spec.CSI.VolumeHandle != a.Name {
			if pv == nil || !strings.HasSuffix(name, "-old") {
				w.t.Errorf("PV %s was taken from its driver while it was attached", name)
			}
		}
		if _, stays := wanted[a.Name]; !stays {
			w.must(attachments.Delete(ctx, a.Name, metav1.DeleteOptions{}))
		}
		delete(wanted, a.Name)
	}
	for handle, name := range wanted {
		if name != "" {
			a := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: handle}}
			a.Spec.Source.PersistentVolumeName, a.Spec.NodeName, named[name] = &name, nodes[name], true
			_, err := attachments.Create(ctx, a, metav1.CreateOptions{})
			w.must(err)
		}
	}
	return named
}

func (w *world) stepPV(o objects, pv *corev1.PersistentVolume, attached bool) {
	was, ref := pv.DeepCopy(), pv.Spec.ClaimRef
	claim := find(o.claims, ref.Namespace, ref.Name)
	switch {
	case ref.UID == "" && claim != nil && claim.Spec.VolumeName == pv.Name && claim.Status.Phase != corev1.ClaimLost:
		ref.UID = claim.UID
	case ref.UID == "":
		pv.Status.Phase = corev1.VolumeAvailable
	case claim != nil && claim.UID == ref.UID:
		pv.Status.Phase = corev1.VolumeBound
	default:
		pv.Status.Phase = corev1.VolumeReleased
	}
	living, erases := pv.DeletionTimestamp == nil, pv.Spec.PersistentVolumeReclaimPolicy == erase
	if erases && pv.Status.Phase == corev1.VolumeReleased {
		delete(w.content, pv.Spec.CSI.VolumeHandle)
		pv.DeletionTimestamp, living, erases = new(metav1.Now()), false, false
	}
	pv.Finalizers = nil
	for _, f := range []struct {
		name   string
		wanted bool
	}{
		{pvswap.ProtectionFinalizer, living || pv.Status.Phase == corev1.VolumeBound},
		{
			pvswap.ProvisionerFinalizer,
			erases || w.isOnLostNode(was) && slices.Contains(was.Finalizers, pvswap.ProvisionerFinalizer),
		},
		{attacherFinalizer, attached || living && slices.Contains(was.Finalizers, attacherFinalizer)},
	} {
		if f.wanted {
			pv.Finalizers = append(pv.Finalizers, f.name)
		}
	}
	if pv.Status.Phase != was.Status.Phase || ref.UID != was.Spec.ClaimRef.UID ||
		!slices.Equal(pv.Finalizers, was.Finalizers) {
		w.must(w.api.Volumes().Update(context.Background(), pv))
	}
}

func (w *world) isOnLostNode(pv *corev1.PersistentVolume) bool {
	return w.lost != "" && pvinfo.PinnedTo(pv) == w.lost
}

// fault is called for each of a command's writes, by number, and gives the answer. do carries the write out.
type fault func(write int, do func() *http.Response) *http.Response

// request gives a command for claims of the app.
func (w *world) request(f fault, names ...string) *Request {
	writes := 0
	r := &Request{Nodes: w}
	r.API, r.Kube = connect(w.t, func(request *http.Request) *http.Response {
		w.mu.Lock()
		defer w.mu.Unlock()
		defer w.step()
		body, _ := io.ReadAll(request.Body)
		request.Body = io.NopCloser(strings.NewReader(string(body)))
		do := func() *http.Response { return w.carryOut(request, strings.Contains(string(body), `"dryRun"`)) }
		if f == nil || request.Method == http.MethodGet {
			return do()
		}
		writes++
		return f(writes, do)
	})
	for _, name := range names {
		r.Claims = append(r.Claims, volume.Claim{Namespace: "shop", Name: name})
	}
	return r
}

func (w *world) carryOut(r *http.Request, dryRun bool) *http.Response {
	evicts := path.Base(r.URL.Path) == "eviction"
	switch {
	case evicts && w.protected:
		refusal := apierrors.NewTooManyRequests("no", 0).ErrStatus
		refusal.Details.Causes = []metav1.StatusCause{{Message: "The disruption budget db needs 1 healthy pods"}}
		return answer(refusal)
	case dryRun:
		return answer(metav1.Status{Code: http.StatusOK, Status: metav1.StatusSuccess})
	case evicts:
		r.Method, r.URL.Path = http.MethodDelete, path.Dir(r.URL.Path)
		if w.evictions++; len(w.mounts) > 0 {
			w.lingering = 3
		}
	}
	return w.serve(r)
}

func driverPod() *corev1.Pod {
	return &corev1.Pod{
		Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: nodeexec.Container}}},
		Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
			{Name: nodeexec.Container, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
		}},
	}
}

func (w *world) Drivers(context.Context) (map[string]*corev1.Pod, error) {
	drivers := map[string]*corev1.Pod{"node1": driverPod(), "node2": driverPod()}
	delete(drivers, w.lost)
	return drivers, nil
}

func (w *world) Run(_ context.Context, node string, stdin, result any, _ ...string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if node == w.lost {
		return nodeexec.ErrNoDriver
	}
	if shared, asked := result.(*nodeapi.Shared); asked && node != w.withoutShare {
		shared.Shares = []nodeapi.Share{{Disk: nodeapi.Disk{Path: "/share", State: nodeapi.DiskOnline}}}
	}
	if users, asked := result.(*[]string); asked {
		query, _ := stdin.(nodeapi.UsersQuery)
		staged := slices.Concat(query.Staged, query.StagedDevices)
		if len(staged) > 0 && w.staged != nil && w.staged(node) {
			*users = staged
		} else if len(query.PVs) > 0 && len(w.mounts) > 0 {
			*users = []string{"app"}
		}
		w.linger()
	}
	return nil
}

func (w *world) Attach(_ context.Context, pod *corev1.Pod, stdin io.Reader, stdout io.Writer) error {
	for orders := json.NewDecoder(stdin); ; {
		var order nodeapi.CopyOrder
		if err := orders.Decode(&order); err != nil {
			return err
		}
		if order.Pass == "" {
			continue
		}
		w.mu.Lock()
		report := nodeapi.CopyReport{Done: true, Error: w.checkError}
		if order.Pass != nodeapi.CheckPass {
			for pair := range slices.Chunk(w.read().mountable(pod), 2) {
				w.content[pair[1].Spec.CSI.VolumeHandle] = w.content[pair[0].Spec.CSI.VolumeHandle]
			}
			report.Error = w.copyError
		}
		w.mu.Unlock()
		if err := json.NewEncoder(stdout).Encode(report); err != nil {
			return err
		}
	}
}

// command plans and applies, and gives the first failure or refusal.
func (w *world) command(ctx context.Context, r *Request, plan func(context.Context) ([]*Step, error)) error {
	defer w.settle()
	steps, err := plan(ctx)
	for _, step := range steps {
		if err == nil && step.State == Refused {
			err = unchangedError(step.Reason)
		} else if err == nil && step.State == Planned {
			err = r.Apply(ctx, step, func(Progress) {})
		}
	}
	return err
}

func (w *world) run(r *Request) error { return w.command(context.Background(), r, r.Plan) }

// wantRunningOn checks that the app runs on volumes of a driver, which have their own policy.
func (w *world) wantRunningOn(driver string) {
	w.t.Helper()
	o := w.read()
	pod := find(o.pods, "shop", w.app.Name)
	if pod == nil || pod.Status.Phase != corev1.PodRunning || o.mountable(pod) == nil {
		w.t.Fatalf("the app does not run: %v", pod)
	}
	for _, pv := range o.mountable(pod) {
		if pv.Spec.CSI.Driver != driver || pv.Spec.PersistentVolumeReclaimPolicy != erase ||
			pv.Annotations[v1alpha1.CopyingAnnotation] != "" {
			w.t.Fatalf("the app has %v, want a volume of %s as its user had it", pv, driver)
		}
	}
}

// wantTidy checks that nothing is left but the app's PVs and so many kept ones, each with its own volume.
func (w *world) wantTidy(kept int) {
	w.t.Helper()
	o := w.read()
	journals, err := w.api.ConfigMaps(v1alpha1.Namespace).List(context.Background(),
		metav1.ListOptions{LabelSelector: v1alpha1.CopyLabel})
	w.must(err)
	handles := map[string]bool{}
	for _, pv := range o.pvs {
		_, handles[pv.Spec.CSI.VolumeHandle] = w.content[pv.Spec.CSI.VolumeHandle]
		if !handles[pv.Spec.CSI.VolumeHandle] {
			w.t.Errorf("the volume of PV %s is erased", pv.Name)
		}
		if pv.Status.Phase != corev1.VolumeBound && (!isReleasable(&pv, pvinfo.Claim(&pv)) ||
			pv.Spec.PersistentVolumeReclaimPolicy != retain) {
			w.t.Errorf("PV %s is neither bound nor kept: %v", pv.Name, &pv)
		}
	}
	want := len(w.app.Spec.Volumes) + kept
	if len(journals.Items) > 0 || len(o.pods) != 1 || len(o.claims) != len(w.app.Spec.Volumes) ||
		len(o.pvs) != want || len(handles) != want || len(w.content) != want {
		w.t.Fatalf("there are %d journals, %d pods, %d claims, %d PVs and volumes %v; want %d PVs", len(journals.Items),
			len(o.pods), len(o.claims), len(o.pvs), w.content, want)
	}
}
