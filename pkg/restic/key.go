package restic

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/crypto/poly1305" //nolint:staticcheck // the format uses it by itself
	"golang.org/x/crypto/scrypt"
)

const (
	nonceBytes   = aes.BlockSize
	sealOverhead = nonceBytes + poly1305.TagSize
	saltBytes    = 64
	maxKeyBytes  = 64 << 10
	// A key file says how much work it takes to open. These are far above what restic chooses.
	maxScryptMemory = 256 << 20
	maxScryptRounds = 256
)

// ErrWrongPassword says that no key of the repository opens with the password.
var ErrWrongPassword = errors.New("the password is wrong")

// KeyCost is scrypt's N.
type KeyCost int

const (
	// SecretPassword takes 32 MiB to try a password, as restic does.
	SecretPassword KeyCost = 1 << 15
	// PublicPassword is for a repository whose password is no secret.
	PublicPassword KeyCost = 1 << 4
)

// key seals with AES-256 in counter mode and Poly1305-AES. Its JSON is restic's master key.
type key struct {
	MAC struct {
		K []byte `json:"k"`
		R []byte `json:"r"`
	} `json:"mac"`
	Encrypt []byte `json:"encrypt"`

	data, nonces cipher.Block
}

// keyOf takes 64 bytes.
func keyOf(material []byte) *key {
	k := &key{Encrypt: material[:32]}
	k.MAC.K, k.MAC.R = material[32:48], material[48:64]
	k.data, _ = aes.NewCipher(k.Encrypt) // both have a valid length
	k.nonces, _ = aes.NewCipher(k.MAC.K)
	return k
}

func random(length int) []byte {
	bytes := make([]byte, length)
	_, _ = rand.Read(bytes) // documented never to fail
	return bytes
}

func newKey() *key { return keyOf(random(64)) }

func (k *key) macKey(nonce []byte) (oneTime [32]byte) {
	copy(oneTime[:16], k.MAC.R)
	k.nonces.Encrypt(oneTime[16:], nonce)
	return oneTime
}

// seal appends the nonce, the encrypted text and its tag.
func (k *key) seal(to, plain []byte) []byte {
	start := len(to)
	to = slices.Grow(to, len(plain)+sealOverhead)[:start+nonceBytes+len(plain)]
	nonce, text := to[start:start+nonceBytes], to[start+nonceBytes:]
	_, _ = rand.Read(nonce)
	cipher.NewCTR(k.data, nonce).XORKeyStream(text, plain)
	var tag [poly1305.TagSize]byte
	poly1305.Sum(&tag, text, new(k.macKey(nonce)))
	return append(to, tag[:]...)
}

// open decrypts in place.
func (k *key) open(sealed []byte) ([]byte, error) {
	if len(sealed) < sealOverhead {
		return nil, ErrDamaged
	}
	end := len(sealed) - poly1305.TagSize
	nonce, text := sealed[:nonceBytes], sealed[nonceBytes:end]
	if !poly1305.Verify((*[poly1305.TagSize]byte)(sealed[end:]), text, new(k.macKey(nonce))) {
		return nil, ErrDamaged
	}
	cipher.NewCTR(k.data, nonce).XORKeyStream(text, text)
	return text, nil
}

type keyFile struct {
	Created  time.Time `json:"created"`
	Username string    `json:"username"`
	Hostname string    `json:"hostname"`
	KDF      string    `json:"kdf"`
	N        int       `json:"N"`
	R        int       `json:"r"`
	P        int       `json:"p"`
	Salt     []byte    `json:"salt"`
	Data     []byte    `json:"data"`
}

func (f *keyFile) derive(password string) (*key, error) {
	if f.KDF != "scrypt" || f.R < 1 || f.N > maxScryptMemory/128/f.R || f.P > maxScryptRounds {
		return nil, ErrDamaged
	}
	material, err := scrypt.Key([]byte(password), f.Salt, f.N, f.R, f.P, 64)
	if err != nil {
		return nil, ErrDamaged
	}
	return keyOf(material), nil
}

func (r *Repository) saveKey(ctx context.Context, password string, cost KeyCost) error {
	f := keyFile{
		Created: time.Now().UTC(), Username: program, KDF: "scrypt", N: int(cost), R: 8, P: 1, Salt: random(saltBytes),
	}
	derived, err := f.derive(password)
	if err != nil {
		return err
	}
	master, _ := json.Marshal(r.key) // it holds only bytes
	f.Data = derived.seal(nil, master)
	text, err := json.Marshal(f)
	if err != nil {
		return err
	}
	return r.Storage.Put(ctx, fileName(keysDir, sha256.Sum256(text)), text)
}

func (r *Repository) findKey(ctx context.Context, password string) (*key, error) {
	ids, err := r.list(ctx, keysDir)
	if err != nil {
		return nil, err
	}
	failure := fmt.Errorf("%s is %w: it has no whole file in %q. Put that back", r.Storage, ErrDamaged, keysDir)
	for _, id := range ids {
		text, err := r.Storage.Get(ctx, fileName(keysDir, id), maxKeyBytes)
		if err != nil {
			return nil, err
		}
		var f keyFile
		if sha256.Sum256(text) != id || json.Unmarshal(text, &f) != nil {
			continue
		}
		derived, err := f.derive(password)
		if err != nil {
			continue
		}
		var master key
		if plain, err := derived.open(f.Data); err != nil {
			failure = fmt.Errorf("%w for %s", ErrWrongPassword, r.Storage)
		} else if json.Unmarshal(plain, &master) == nil {
			if material := slices.Concat(master.Encrypt, master.MAC.K, master.MAC.R); len(material) == 64 {
				return keyOf(material), nil
			}
		}
	}
	return nil, failure
}
