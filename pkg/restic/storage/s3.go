package storage

import (
	"bytes"
	"cmp"
	"context"
	"crypto/md5"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// patience is how long a server may take.
type patience struct {
	probe   time.Duration // for all of the first call
	silence time.Duration // for a request in which no byte moves
	retry   time.Duration // for further tries, from the first failure
	backOff time.Duration // before the second try
}

var defaultPatience = patience{
	probe: 20 * time.Second, silence: 30 * time.Second, retry: time.Minute, backOff: 100 * time.Millisecond,
}

type bucket struct {
	location
	core     *minio.Core
	patience patience
	redact   *strings.Replacer
}

func openBucket(ctx context.Context, c Config, where location, p patience) (Storage, error) {
	if c.AccessKey == "" || c.SecretKey == "" {
		return nil, fmt.Errorf("%s needs keys: set %s and %s", where, keyAccessKey, keySecretKey)
	}
	transport, err := newTransport(c.CA, p.silence)
	if err != nil {
		return nil, err
	}
	core, err := minio.NewCore(where.host, &minio.Options{
		Creds:  credentials.NewStaticV4(c.AccessKey, c.SecretKey, ""),
		Secure: where.scheme == "https", Region: c.Region, Transport: transport,
		MaxRetries: 1, // its own would not cover a body that breaks
	})
	if err != nil {
		return nil, fmt.Errorf("%s has no valid host: %w", keyRepository, err)
	}
	b := &bucket{location: where, core: core, patience: p}
	b.redact = strings.NewReplacer(c.SecretKey, "***", c.AccessKey, "***")
	return b, b.probe(ctx)
}

// probe lists under the prefix, which is all that keys may be allowed.
func (b *bucket) probe(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, b.patience.probe)
	defer cancel()
	options := minio.ListObjectsOptions{Prefix: asPrefix(b.prefix), MaxKeys: 1, FetchOwner: new(false)}
	var last error
	for try := 0; limited.Err() == nil; try++ {
		var err error
		for object := range b.core.ListObjectsIter(limited, b.bucket, options) {
			err = object.Err
			break
		}
		if limited.Err() != nil {
			break
		}
		if last = err; err == nil {
			return nil
		}
		// An answer that names the bucket's region has put the client right.
		answer, answered := errors.AsType[minio.ErrorResponse](err)
		if redirected := try == 0 && answer.Region != ""; !redirected && (!mayPass(err) || !answered && try == 2) {
			break
		}
		b.pause(limited, try)
	}
	return cmp.Or(ctx.Err(), fmt.Errorf("cannot open %s: %w", b, b.explain(cmp.Or(last, errSilent))))
}

func (b *bucket) pause(ctx context.Context, try int) {
	longest := b.patience.backOff << min(try, 6)
	select {
	case <-ctx.Done():
	case <-time.After(longest/2 + rand.N(longest/2)):
	}
}

// final is an error that is worded already, and that another try would not change.
type final struct{ error }

func (f final) Unwrap() error { return f.error }

func mayPass(err error) bool {
	if answer, ok := errors.AsType[minio.ErrorResponse](err); ok {
		status := answer.StatusCode
		return status >= 500 && status != http.StatusNotImplemented ||
			status == http.StatusTooManyRequests || status == http.StatusRequestTimeout ||
			slices.Contains([]string{"SlowDown", "RequestTimeout", "IncompleteBody", "BadDigest", "OperationAborted"},
				answer.Code)
	}
	_, isFinal := errors.AsType[final](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return !isFinal && !untrusted && !isPlainHTTP(err) && !errors.Is(err, errNotS3)
}

func isPlainHTTP(err error) bool {
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return notTLS || errors.Is(err, http.ErrSchemeMismatch)
}

// explain names the cause and the fix.
func (b *bucket) explain(err error) error {
	if worded, ok := errors.AsType[final](err); ok {
		return worded.error
	}
	if answer, ok := errors.AsType[minio.ErrorResponse](err); ok {
		return b.explainAnswer(answer)
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the certificate of %s is not trusted (%w): put its CA in the Secret as %s, "+
			"and use a host name that it is valid for", b.host, untrusted.Err, keyCA)
	}
	if inner, ok := errors.AsType[*url.Error](err); ok {
		err = inner.Err
	}
	switch {
	case isPlainHTTP(err):
		return fmt.Errorf("%s does not speak TLS: check the port, or begin %s with s3:http://", b.host, keyRepository)
	case errors.Is(err, errNotS3):
		return fmt.Errorf("%s does not answer as an S3 server does: check the host and port in %s, and any proxy",
			b.host, keyRepository)
	}
	// Not wrapped: a connection that breaks must not read as a short file, or as a missing one.
	return fmt.Errorf("%s is unreachable (%s): check that the server is up, and that the node can reach it",
		b.host, err.Error())
}

func (b *bucket) explainAnswer(answer minio.ErrorResponse) error {
	// Some servers repeat the access key.
	said := b.redact.Replace(strings.Join(strings.Fields(answer.Code+": "+answer.Message), " "))
	said = fmt.Sprintf("%.200s", strings.TrimRight(said, ".:"))
	switch code, status := answer.Code, answer.StatusCode; {
	case code == minio.NoSuchBucket:
		return fmt.Errorf("the bucket %s does not exist: create it, or correct %s", b.bucket, keyRepository)
	case code == "InvalidAccessKeyId" || code == "SignatureDoesNotMatch":
		return fmt.Errorf("the server refuses the keys (%s): correct %s and %s", code, keyAccessKey, keySecretKey)
	case code == "RequestTimeTooSkewed":
		return errors.New("the clocks of the node and the server are too far apart: set them, for example with NTP")
	case code == minio.AuthorizationHeaderMalformed || code == minio.InvalidRegion || code == "PermanentRedirect":
		return fmt.Errorf("the bucket is in another region (%s): correct %s, and the host in %s",
			said, keyRegion, keyRepository)
	case status == http.StatusForbidden || status == http.StatusUnauthorized:
		return fmt.Errorf("access is denied (%s): check %s and %s, and let them list, get, put and delete there",
			said, keyAccessKey, keySecretKey)
	case status == http.StatusTooManyRequests || code == "SlowDown":
		return fmt.Errorf("the server keeps throttling requests (%s): raise its limits, or back up less often", said)
	case status == http.StatusBadRequest && b.scheme == "http" && strings.Contains(said, "HTTPS"):
		return fmt.Errorf("%s speaks only TLS: begin %s with s3:https://", b.host, keyRepository)
	}
	return fmt.Errorf("the server answers with status %d (%s): see its log, and check %s",
		answer.StatusCode, said, keyRepository)
}

// on runs one operation with the name's key until it succeeds, cannot succeed, or has failed for too long.
func (b *bucket) on(ctx context.Context, verb, name string, operation func(key string) error) error {
	key, err := below(b.prefix, name)
	if err != nil {
		return err
	}
	var giveUp time.Time
	for try := 0; ctx.Err() == nil; try++ {
		if err = operation(key); err == nil {
			return nil
		}
		if try == 0 {
			giveUp = time.Now().Add(b.patience.retry)
		}
		if ctx.Err() == nil && (!mayPass(err) || time.Now().After(giveUp)) {
			return fmt.Errorf("cannot %s %s: %w", verb, strings.TrimSuffix(b.String()+"/"+name, "/"), b.explain(err))
		}
		b.pause(ctx, try)
	}
	return ctx.Err()
}

func (b *bucket) Sub(dir string) Storage {
	sub := *b
	sub.prefix = subDir(b.prefix, dir)
	return &sub
}

func (b *bucket) Put(ctx context.Context, name string, data []byte) error {
	sum := md5.Sum(data) // the server checks it, at less cost than a signed payload
	digest := base64.StdEncoding.EncodeToString(sum[:])
	return b.on(ctx, "write", name, func(key string) error {
		body := &loan{data: data}
		defer body.end()
		_, err := b.core.PutObject(ctx, b.bucket, key, body, int64(len(data)), digest, "",
			minio.PutObjectOptions{ContentType: "application/octet-stream", DisableContentSha256: true})
		return err
	})
}

func (b *bucket) get(ctx context.Context, key string, options minio.GetObjectOptions,
) (io.ReadCloser, minio.ObjectInfo, http.Header, error) {
	body, info, header, err := b.core.GetObject(ctx, b.bucket, key, options)
	switch answer := minio.ToErrorResponse(err); {
	case answer.Code == minio.NoSuchKey:
		err = final{fs.ErrNotExist}
	case answer.StatusCode == http.StatusRequestedRangeNotSatisfiable:
		err = final{io.ErrUnexpectedEOF}
	}
	return body, info, header, err
}

func (b *bucket) Get(ctx context.Context, name string, limit int64) (data []byte, err error) {
	err = b.on(ctx, "read", name, func(key string) error {
		body, info, _, err := b.get(ctx, key, minio.GetObjectOptions{})
		if err != nil {
			return err
		}
		defer func() { _ = body.Close() }()
		if info.Size > limit {
			return final{tooLarge(limit)}
		}
		buffer := bytes.NewBuffer(make([]byte, 0, max(info.Size, 0)+bytes.MinRead))
		if _, err = buffer.ReadFrom(io.LimitReader(body, max(limit, limit+1))); int64(buffer.Len()) > limit {
			return final{tooLarge(limit)}
		}
		data = buffer.Bytes()
		return err
	})
	if err != nil {
		return nil, err
	}
	return data, nil
}

func (b *bucket) ReadAt(ctx context.Context, name string, into []byte, offset int64) error {
	return b.on(ctx, "read", name, func(key string) error {
		var options minio.GetObjectOptions
		if len(into) > 0 {
			options.Set("Range", fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(into))-1))
		}
		body, info, header, err := b.get(ctx, key, options)
		if err != nil {
			return err
		}
		defer func() { _ = body.Close() }()
		if len(into) == 0 {
			return nil
		}
		first, last := int64(0), info.Size-1 // of the whole file, which a server may send in place of a range
		if sent := header.Get("Content-Range"); sent != "" {
			if _, err := fmt.Sscanf(sent, "bytes %d-%d", &first, &last); err != nil || first > offset {
				return errNotS3
			}
		} else if info.Size < 0 {
			return errNotS3
		}
		if last < offset+int64(len(into))-1 {
			return final{io.ErrUnexpectedEOF}
		}
		if _, err = io.CopyN(io.Discard, body, offset-first); err == nil {
			_, err = io.ReadFull(body, into)
		}
		return err
	})
}

func asPrefix(key string) string { return strings.TrimPrefix(key+"/", "/") }

// list gives the keys in dir without its prefix. After a failure a recursive one goes on where it was.
func (b *bucket) list(ctx context.Context, dir string, recursive bool, each func(string, int64) error) error {
	var stopped error
	options := minio.ListObjectsOptions{Recursive: recursive, FetchOwner: new(false)}
	err := b.on(ctx, "list", dir, func(key string) error {
		options.Prefix = asPrefix(key)
		for object := range b.core.ListObjectsIter(ctx, b.bucket, options) {
			if object.Err != nil {
				return object.Err
			}
			if name, inside := strings.CutPrefix(object.Key, options.Prefix); inside && name != "" {
				if stopped = each(name, object.Size); stopped != nil {
					return nil
				}
			}
			if recursive {
				options.StartAfter = object.Key
			}
		}
		return ctx.Err() // the iterator ends without a word when it is cancelled
	})
	return cmp.Or(stopped, err)
}

func (b *bucket) List(ctx context.Context, dir string, each func(name string, size int64) error) error {
	return b.list(ctx, dir, true, func(name string, size int64) error {
		if strings.HasSuffix(name, "/") { // some tools make an object for each directory
			return nil
		}
		return each(path.Join(dir, name), size)
	})
}

func (b *bucket) Dirs(ctx context.Context, dir string) ([]string, error) {
	var names []string
	err := b.list(ctx, dir, false, func(name string, _ int64) error {
		if name, isDir := strings.CutSuffix(name, "/"); isDir && name != "" {
			names = append(names, name)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func (b *bucket) Remove(ctx context.Context, name string) error {
	return b.on(ctx, "remove", name, func(key string) error {
		err := b.core.RemoveObject(ctx, b.bucket, key, minio.RemoveObjectOptions{})
		if answer := minio.ToErrorResponse(err); answer.Code == minio.NoSuchKey || answer.StatusCode == http.StatusOK {
			return nil
		}
		return err
	})
}
