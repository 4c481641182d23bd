package main

import (
	"bytes"
	"errors"
	"io"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// right is one verb on one resource. With no namespace it holds in all of them.
type right struct{ user, namespace, group, resource, verb string }

// rbacObject has the fields of roles and of bindings.
type rbacObject struct {
	Kind     string
	Metadata metav1.ObjectMeta
	Rules    []rbacv1.PolicyRule
	RoleRef  rbacv1.RoleRef
	Subjects []rbacv1.Subject
}

// granted lists the rights that a manifest gives to service accounts, in its order.
func granted(manifest []byte) ([]right, error) {
	var objects []rbacObject
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(manifest)); ; {
		var object rbacObject
		if err := decoder.Decode(&object); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		objects = append(objects, object)
	}
	var rights []right
	for _, binding := range objects {
		for _, role := range objects {
			inReach := role.Metadata.Namespace == "" || role.Metadata.Namespace == binding.Metadata.Namespace
			if !inReach || role.Kind != binding.RoleRef.Kind || role.Metadata.Name != binding.RoleRef.Name {
				continue
			}
			for _, subject := range binding.Subjects {
				rights = append(rights,
					expand(role.Rules, accountPrefix+subject.Namespace+":"+subject.Name, binding.Metadata.Namespace)...)
			}
		}
	}
	if len(rights) == 0 {
		return nil, errors.New("it binds no role: give a manifest such as deploy/install-snapshots.yaml")
	}
	return rights, nil
}

func expand(rules []rbacv1.PolicyRule, user, namespace string) (rights []right) {
	for _, rule := range rules {
		for _, group := range rule.APIGroups {
			for _, resource := range rule.Resources {
				for _, verb := range rule.Verbs {
					rights = append(rights, right{user, namespace, group, resource, verb})
				}
			}
		}
	}
	return rights
}
