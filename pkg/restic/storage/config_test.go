package storage

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

func secretWith(pairs ...string) map[string][]byte {
	data := map[string][]byte{
		keyRepository: []byte("s3:host/bucket"), keyPassword: []byte("hush1"),
		keyAccessKey: []byte("hush2"), keySecretKey: []byte("hush3"),
	}
	for i := 0; i < len(pairs); i += 2 {
		data[pairs[i]] = []byte(pairs[i+1])
	}
	return data
}

func TestRepositoriesAreReadAsResticReadsThem(t *testing.T) {
	for text, want := range map[string]string{
		"s3:http://host:9000/bucket/a/b/":  "s3:http://host:9000/bucket/a/b",
		"s3:https://[::1]:9000/bucket//a":  "s3:https://[::1]:9000/bucket/a",
		"s3:https://host/bucket/a%20b":     "s3:https://host/bucket/a b",
		"s3:host/bucket/me@example":        "s3:https://host/bucket/me@example",
		"s3://host/bucket":                 "s3:https://host/bucket",
		"\ufeffs3:host:443/bucket/a%b\r\n": "s3:https://host:443/bucket/a%b",
		"/mnt/backups/":                    "/mnt/backups",
		"local:/mnt/a:b":                   "/mnt/a:b",
	} {
		if c, err := ParseSecret(secretWith(keyRepository, text)); err != nil || c.String() != want {
			t.Errorf("%q: got %s: %v", text, c, err)
		}
	}
}

func TestASecretIsTrimmedAndNeverPrinted(t *testing.T) {
	c, err := ParseSecret(secretWith(keyPassword, "\ufeffhush 1\r\n", keyRegion, "eu\n", keyReadOnly, "True\n"))
	want := Config{
		Repository: "s3:host/bucket", Password: "hush 1", AccessKey: "hush2", SecretKey: "hush3", Region: "eu",
		ReadOnly: true,
	}
	var back Config
	if text, _ := json.Marshal(c); err != nil || json.Unmarshal(text, &back) != nil || back != want {
		t.Errorf("got %s: %v", text, err)
	}
	if printed := fmt.Sprintf("%v %+v %#v %s", c, &c, c, c); strings.Contains(printed, "hush") {
		t.Error(printed)
	}
	if _, err := ParseSecret(secretWith(keyRepository, "/mnt", keyAccessKey, "", keySecretKey, "")); err != nil {
		t.Errorf("a folder needs no keys: %v", err)
	}
}

func TestAMistakeInTheSecretIsNamedWithoutItsValue(t *testing.T) {
	for _, c := range [][3]string{
		{keyRepository, "", "lacks a value for RESTIC_REPOSITORY"},
		{keyPassword, "\n", "lacks a value for RESTIC_PASSWORD"},
		{keySecretKey, "", "lacks a value for AWS_SECRET_ACCESS_KEY"},
		{keyAccessKey, "hush\nhush", "line break"},
		{keyCA, "hush", "PEM"},
		{keyReadOnly, "hush", `neither "true" nor "false"`},
		{keyRepository, "s3:https://me:hush@host/bucket", "a user or a password"},
		{keyRepository, "s3:https://me:hush/hush@host/bucket", "a user or a password"},
		{keyRepository, "s3:me:/hush@host/bucket", "a user or a password"},
		{keyRepository, "s3:hush@host/bucket", "a user or a password"},
		{keyRepository, "rest:https://me:hush@host/", "backend rest"},
		{keyRepository, "sftp:hush@host:/a", "backend sftp"},
		{keyRepository, "b2:hush", "backend b2"},
		{keyRepository, "https://host/hush", "without s3:"},
		{keyRepository, "hush/backups", "relative"},
		{keyRepository, "local:hush", "relative"},
		{keyRepository, "hush:/export", "no known kind"},
		{keyRepository, `"s3:host/hush"`, "quotes"},
		{keyRepository, "/", "root directory"},
		{keyRepository, "s3://hush", "both a host and a bucket"},
		{keyRepository, "s3:ftp://host/hush", "neither http nor https"},
		{keyRepository, "s3:/hush", "no valid host"},
		{keyRepository, "s3:host/hush hush", "name of a bucket"},
		{keyRepository, "s3:host/bucket/../hush", ".."},
		{keyRepository, "s3:https://host/bucket?key=hush", "a ?"},
	} {
		_, err := ParseSecret(secretWith(c[0], c[1]))
		if err == nil || !strings.Contains(err.Error(), c[2]) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%s=%q: got %v, want %q", c[0], c[1], err, c[2])
		}
	}
}
