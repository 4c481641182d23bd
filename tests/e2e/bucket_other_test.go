//go:build e2e && !linux

package e2e

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func warmBucket() (stop func()) { return func() {} }

func useBucket(t *testing.T, _ *harness.Scenario) {
	t.Skip("the tests of backups need the lab, and so Linux")
}
