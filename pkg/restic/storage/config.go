package storage

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// The keys of the Secret. All but the last two are restic's own variables.
const (
	keyRepository = "RESTIC_REPOSITORY"
	keyPassword   = "RESTIC_PASSWORD"
	keyAccessKey  = "AWS_ACCESS_KEY_ID"
	keySecretKey  = "AWS_SECRET_ACCESS_KEY"
	keyRegion     = "AWS_DEFAULT_REGION"
	keyCA         = "ca.crt"
	keyReadOnly   = "LOCALPATH_READ_ONLY"

	repositoryForms = "s3:https://HOST/BUCKET/PREFIX, or the absolute path of a folder that every node mounts"
)

// ErrReadOnly refuses a change to a storage that was opened with Config.ReadOnly.
var ErrReadOnly = errors.New("the Secret has " + keyReadOnly + ": remove that key to let this cluster write backups")

// Config says where backups go. Its JSON holds the keys, and what fmt prints of it does not.
type Config struct {
	Repository string `json:"repository"`
	Password   string `json:"password"`
	AccessKey  string `json:"accessKey,omitempty"`
	SecretKey  string `json:"secretKey,omitempty"`
	Region     string `json:"region,omitempty"`
	CA         string `json:"ca,omitempty"` // PEM
	ReadOnly   bool   `json:"readOnly,omitempty"`
}

func (c Config) String() string {
	where, err := parseLocation(c.Repository)
	if err != nil {
		return "an invalid repository"
	}
	return where.String()
}

// GoString keeps the keys out of %#v.
func (c Config) GoString() string { return c.String() }

// ParseSecret reads the data of the Secret. Its errors repeat no value, since any might be a key in the wrong place.
func ParseSecret(data map[string][]byte) (Config, error) {
	value := func(key string) string {
		return strings.TrimSpace(strings.TrimPrefix(string(data[key]), "\ufeff"))
	}
	c := Config{
		Repository: value(keyRepository), Password: value(keyPassword), Region: value(keyRegion),
		AccessKey: value(keyAccessKey), SecretKey: value(keySecretKey), CA: value(keyCA),
	}
	required := []string{keyRepository, keyPassword}
	if strings.HasPrefix(c.Repository, "s3:") {
		required = append(required, keyAccessKey, keySecretKey)
	}
	where, err := parseLocation(c.Repository)
	if err != nil && c.Repository != "" {
		return Config{}, err
	}
	if missing := slices.DeleteFunc(required, func(key string) bool { return value(key) != "" }); len(missing) > 0 {
		return Config{}, fmt.Errorf("the Secret lacks a value for %s: add that under exactly this name",
			strings.Join(missing, " and "))
	}
	for _, key := range []string{keyAccessKey, keySecretKey, keyRegion} {
		if where.folder == "" && strings.ContainsFunc(value(key), unicode.IsControl) {
			return Config{}, fmt.Errorf("%s has a line break or another control character: give only the value", key)
		}
	}
	if c.CA != "" && !x509.NewCertPool().AppendCertsFromPEM([]byte(c.CA)) {
		return Config{}, errBadCA
	}
	if text := value(keyReadOnly); text != "" {
		if c.ReadOnly, err = strconv.ParseBool(strings.ToLower(text)); err != nil {
			return Config{}, errors.New(keyReadOnly + ` is neither "true" nor "false": use one of them`)
		}
	}
	return c, nil
}

var errBadCA = errors.New(keyCA + " holds no certificate: use PEM, which begins with -----BEGIN CERTIFICATE-----")

// location is a folder, or else a prefix in a bucket.
type location struct {
	folder               string
	scheme               string
	host, bucket, prefix string
}

func (l location) String() string {
	if l.folder != "" {
		return l.folder
	}
	return "s3:" + l.scheme + "://" + path.Join(l.host, l.bucket, l.prefix)
}

func parseLocation(text string) (location, error) {
	kind, rest, _ := strings.Cut(text, ":")
	var problem string
	switch {
	case strings.ContainsFunc(text, unicode.IsControl):
		problem = "has a line break or another control character"
	case kind == "s3":
		return parseBucket(rest)
	case path.IsAbs(text) || kind == "local" && path.IsAbs(rest):
		if folder := path.Clean(strings.TrimPrefix(text, "local:")); folder != "/" {
			return location{folder: folder}, nil
		}
		problem = "is the node's root directory"
	case kind == "http" || kind == "https":
		problem = "is a URL without s3: before it"
	case slices.Contains([]string{"sftp", "rest", "b2", "azure", "gs", "swift", "rclone"}, kind):
		problem = "names restic's backend " + kind + ", which is not supported"
	case strings.HasPrefix(text, `"`) || strings.HasPrefix(text, "'"):
		problem = "has quotes as part of its value"
	case kind == "local" || kind == text:
		problem = "is a relative path"
	default:
		problem = "names no known kind of storage"
	}
	return location{}, fmt.Errorf("%s %s: use %s", keyRepository, problem, repositoryForms)
}

func parseBucket(text string) (location, error) {
	invalid := func(problem string) (location, error) {
		return location{}, fmt.Errorf("%s %s: use s3:https://HOST/BUCKET/PREFIX", keyRepository, problem)
	}
	l := location{scheme: "https"}
	scheme, rest, isURL := strings.Cut(text, "://")
	if isURL {
		l.scheme = strings.ToLower(scheme)
	} else {
		rest = strings.TrimPrefix(text, "//")
	}
	// A secret key may hold a slash, so the @ need not be in the first element.
	if user, _, found := strings.Cut(rest, "@"); found {
		first, _, hasSlash := strings.Cut(user, "/")
		if _, err := url.Parse("//" + first); !hasSlash || err != nil || strings.HasSuffix(first, ":") {
			return location{}, fmt.Errorf("%s has a user or a password in its URL: move them to %s and %s",
				keyRepository, keyAccessKey, keySecretKey)
		}
	}
	if l.scheme != "http" && l.scheme != "https" {
		return invalid("has a URL that is neither http nor https")
	}
	l.host, rest, _ = strings.Cut(rest, "/")
	if parsed, err := url.Parse("//" + l.host); err != nil || parsed.Hostname() == "" || parsed.Host != l.host {
		return invalid("has no valid host and port")
	}
	if isURL { // restic decodes only this form
		parsed, err := url.Parse("//host/" + rest)
		if err != nil || strings.ContainsAny(rest, "?#") {
			return invalid("has a ?, a # or a stray % in its URL")
		}
		rest = parsed.Path[1:]
	}
	l.bucket, rest, _ = strings.Cut(rest, "/")
	switch {
	case l.bucket == "":
		return invalid("needs both a host and a bucket")
	case s3utils.CheckValidBucketName(l.bucket) != nil:
		return invalid("has no valid name of a bucket after its host")
	case slices.Contains(strings.Split(rest, "/"), ".."):
		return invalid("has .. in its prefix")
	}
	l.prefix = path.Clean("/" + rest)[1:]
	return l, nil
}

// Open reaches the storage, or says why it cannot. Its error is never fs.ErrNotExist.
// hostRoot is where this process sees the node's /.
func Open(ctx context.Context, c Config, hostRoot string) (Storage, error) {
	where, err := parseLocation(c.Repository)
	if err != nil {
		return nil, err
	}
	var opened Storage
	if where.folder != "" {
		opened, err = openFolder(ctx, hostRoot, where.folder, !c.ReadOnly)
	} else {
		opened, err = openBucket(ctx, c, where, defaultPatience)
	}
	switch {
	case err != nil:
		return nil, notMissing(err)
	case c.ReadOnly:
		return readOnly{opened}, nil
	}
	return opened, nil
}

type readOnly struct{ Storage }

func (readOnly) Put(context.Context, string, []byte) error { return ErrReadOnly }
func (readOnly) Remove(context.Context, string) error      { return ErrReadOnly }
func (r readOnly) Sub(dir string) Storage                  { return readOnly{r.Storage.Sub(dir)} }

// notMissing keeps an error about something else from saying that the file asked for is missing.
func notMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New(err.Error())
	}
	return err
}

// below joins a Sub's directory and a name in it, which must not lead out of it. An empty name is the directory.
func below(dir, name string) (string, error) {
	full := strings.TrimSuffix(name, "/")
	if dir != "" {
		full = strings.TrimSuffix(dir+"/"+full, "/")
	}
	if name == "/" || full != "" && (full == "." || !fs.ValidPath(full)) {
		return "", fmt.Errorf("%q is no valid name in a repository", dir+"/"+name)
	}
	return full, nil
}

// subDir is the directory of a Sub. It is not cleaned, so that below refuses one that leads elsewhere.
func subDir(dir, sub string) string {
	if sub = strings.TrimSuffix(sub, "/"); dir == "" || sub == "" {
		return dir + sub
	}
	return dir + "/" + sub
}

func tooLarge(limit int64) error {
	return fmt.Errorf("it has more than the %d bytes that it may have", limit)
}
