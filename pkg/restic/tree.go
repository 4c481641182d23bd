package restic

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
)

const (
	// A larger tree is never in memory uncompressed. That of a million files would take 300 MB.
	largeTree   = 1 << 20
	cachedBytes = packBytes + packSlack
)

// TreeWriter makes one tree. Its zero value is an empty one.
type TreeWriter struct {
	text  bytes.Buffer
	nodes int

	// These are set once it is large.
	compressed bytes.Buffer
	compressor *zstd.Encoder
	hash       hash.Hash
	length     int64
}

// Add takes nodes in the order of their names.
func (w *TreeWriter) Add(node *Node) error {
	if w.nodes++; w.nodes == 1 {
		w.text.WriteString(`{"nodes":[`)
	} else {
		w.text.WriteByte(',')
	}
	if err := json.NewEncoder(&w.text).Encode(node); err != nil {
		return err
	}
	w.text.Truncate(w.text.Len() - len("\n"))
	if w.text.Len() < largeTree {
		return nil
	}
	return w.compress()
}

func (w *TreeWriter) compress() (err error) {
	if w.compressor == nil {
		w.hash = sha256.New()
		if w.compressor, err = zstd.NewWriter(&w.compressed, encoderOptions(1)...); err != nil {
			return err
		}
	}
	if w.length += int64(w.text.Len()); w.length > math.MaxUint32 {
		return errors.New("the listing of one directory takes over 4 GiB, which is the limit: split it")
	}
	_, err = w.text.WriteTo(io.MultiWriter(w.hash, w.compressor))
	return err
}

// SaveTree ends a tree and saves it.
func (r *Repository) SaveTree(ctx context.Context, w *TreeWriter, scratch *Scratch) (id ID, err error) {
	if w.nodes == 0 {
		w.text.WriteString(`{"nodes":[`)
	}
	w.text.WriteString("]}\n")
	if w.compressor == nil {
		id = sha256.Sum256(w.text.Bytes())
		return id, r.Save(ctx, TreeBlob, id, w.text.Bytes(), scratch)
	}
	if err := errors.Join(w.compress(), w.compressor.Close()); err != nil {
		return id, err
	}
	if id = ID(w.hash.Sum(nil)); r.Has(TreeBlob, id) {
		return id, nil
	}
	sealed := r.key.seal(nil, w.compressed.Bytes())
	w.compressed = bytes.Buffer{}
	return id, r.addToPack(ctx, blob{ID: id, Kind: TreeBlob, Plain: uint32(w.length)}, sealed)
}

// packCache holds the packs of trees that were read last. A request for each directory would be slow.
type packCache struct {
	mu    sync.Mutex
	packs []cachedPack // the latest first
}

type cachedPack struct {
	id   ID
	data []byte
}

func (r *Repository) readTree(ctx context.Context, e entry, in pack) ([]byte, error) {
	if in.size > cachedBytes || in.damaged {
		sealed := make([]byte, e.length)
		return sealed, r.readPack(ctx, in.id, sealed, int64(e.offset))
	}
	c := &r.trees
	c.mu.Lock()
	defer c.mu.Unlock()
	found := cachedPack{id: in.id}
	if i := slices.IndexFunc(c.packs, func(p cachedPack) bool { return p.id == in.id }); i >= 0 {
		found = c.packs[i]
		c.packs = slices.Delete(c.packs, i, i+1)
	} else {
		found.data = make([]byte, in.size)
		if err := r.readPack(ctx, in.id, found.data, 0); err != nil {
			return nil, err
		}
	}
	c.packs = slices.Insert(c.packs, 0, found)
	bytes := 0
	c.packs = slices.DeleteFunc(c.packs, func(p cachedPack) bool {
		bytes += len(p.data)
		return bytes > cachedBytes
	})
	return slices.Clone(found.data[e.offset:][:e.length]), nil
}

// openTree checks a tree, and gives a way to read its text.
func (r *Repository) openTree(b blob, sealed []byte) (io.ReadCloser, error) {
	if b.Plain < largeTree {
		plain, err := r.decode(b, sealed, new([]byte))
		return io.NopCloser(bytes.NewReader(plain)), err
	}
	compressed, err := r.key.open(sealed)
	if err != nil {
		return nil, err
	}
	text, err := zstd.NewReader(bytes.NewReader(compressed), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, err
	}
	sum := sha256.New()
	if _, err := io.Copy(sum, text); err != nil || ID(sum.Sum(nil)) != b.ID {
		text.Close()
		return nil, ErrDamaged
	}
	return text.IOReadCloser(), text.Reset(bytes.NewReader(compressed))
}

// EachNode calls visit with the nodes of a tree, in order.
func (r *Repository) EachNode(ctx context.Context, tree ID, visit func(*Node) error) error {
	number, e, in := r.index.find(TreeBlob, tree)
	if number < 0 {
		return missingError(tree)
	}
	var text io.ReadCloser
	open := func(b blob, sealed []byte) (err error) {
		text, err = r.openTree(b, sealed)
		return err
	}
	sealed, err := r.readTree(ctx, e, in)
	if err == nil {
		err = open(e.blob(), sealed)
	}
	if errors.Is(err, ErrDamaged) {
		err = r.withAnyCopy(ctx, e, open)
	}
	if err != nil {
		return err
	}
	defer text.Close()
	malformed := fmt.Errorf("tree %s is %w", tree.Short(), ErrDamaged)
	nodes := json.NewDecoder(text)
	for _, expected := range []json.Token{json.Delim('{'), "nodes", json.Delim('[')} {
		if token, _ := nodes.Token(); token != expected {
			return malformed
		}
	}
	for nodes.More() {
		var node Node
		if nodes.Decode(&node) != nil || (node.Type == Dir) != (node.Subtree != nil) {
			return malformed
		}
		if err := visit(&node); err != nil {
			return err
		}
	}
	if token, _ := nodes.Token(); token != json.Delim(']') {
		return malformed
	}
	return ctx.Err()
}
