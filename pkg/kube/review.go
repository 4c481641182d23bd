package kube

import (
	"context"
	"encoding/json"
)

// The reviews' bodies are written by hand, since two APIs would be linked for one type each.

// User is someone whom the API server knows.
type User struct {
	Name   string   `json:"username"`
	Groups []string `json:"groups"`
}

// ServiceAccount is the user that a service account's tokens stand for.
func ServiceAccount(namespace, name string) User {
	return User{
		Name:   "system:serviceaccount:" + namespace + ":" + name,
		Groups: []string{"system:serviceaccounts", "system:serviceaccounts:" + namespace, "system:authenticated"},
	}
}

// Authenticate gives the user of a token that was made for an audience, or nil.
func (c *Client) Authenticate(ctx context.Context, token, audience string) (*User, error) {
	var status struct {
		Authenticated bool
		Audiences     []string
		User          User
	}
	spec := map[string]any{"token": token, "audiences": []string{audience}}
	err := c.review(ctx, "authentication.k8s.io/v1", "TokenReview", "tokenreviews", spec, &status)
	// An authenticator that knows nothing of audiences gives none, or the API server's own.
	if err != nil || !status.Authenticated || len(status.Audiences) != 1 || status.Audiences[0] != audience {
		return nil, err
	}
	return &status.User, nil
}

// MayGet reports whether a user may get a non-resource URL, such as /metrics.
func (c *Client) MayGet(ctx context.Context, user User, path string) (bool, error) {
	var status struct{ Allowed bool }
	spec := map[string]any{
		"user": user.Name, "groups": user.Groups,
		"nonResourceAttributes": map[string]string{"verb": "get", "path": path},
	}
	err := c.review(ctx, "authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews", spec, &status)
	return status.Allowed, err
}

func (c *Client) review(ctx context.Context, version, kind, plural string, spec, status any) error {
	body, err := json.Marshal(map[string]any{"apiVersion": version, "kind": kind, "spec": spec})
	if err != nil {
		return err
	}
	answer, err := c.core.Post().AbsPath("/apis", version, plural).
		SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").Body(body).DoRaw(ctx)
	if err != nil {
		return err
	}
	return json.Unmarshal(answer, &struct{ Status any }{status})
}
