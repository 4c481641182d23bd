package v1alpha1

import (
	"encoding/json"
	"testing"
)

func TestOneUnreadablePVDoesNotFailAList(t *testing.T) {
	var list VolumeReplacementList
	err := json.Unmarshal([]byte(`{"items": [
		{"spec": {"old": {"metadata": {"name": "a"}, "spec": {"accessModes": "ReadWriteOnce"}}}},
		{"spec": {"old": {"metadata": {"name": "b"}}}}]}`), &list)
	if err != nil || list.Items[0].Spec.Old.Name != "" || list.Items[1].Spec.Old.Name != "b" {
		t.Fatalf("got %+v, %v", list.Items, err)
	}
}
