package linux

import "testing"

func TestThisKernelPassesTheCheck(t *testing.T) {
	if err := CheckKernel(); err != nil {
		t.Error(err)
	}
}
