package movesim

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestADeletedNodesVolumesAreRestoredFromTheirBackup(t *testing.T) {
	setup{nodes: "ab", settings: "onNodeLoss=restore"}.run(t, func(f *fleet) {
		var uid types.UID
		f.do(func() { f.backup, uid = len(f.ledger)-1, f.claims["data"].UID })
		time.Sleep(10 * time.Second)
		f.do(func() { f.powerOff("a"); f.deleteNode("a") })
		f.runsWithin(90*time.Second, "b")
		f.do(func() {
			lost := f.lacks(f.backup, f.named("data").records) // which checks that it builds on the backup
			if lost[len(lost)-1].node != "b" || f.claims["data"].UID != uid {
				f.t.Error("the claim does not go on from its backup")
			}
		})
	})
}

func TestByDefaultALostNodeIsWaitedFor(t *testing.T) {
	setup{nodes: "ab"}.run(t, func(f *fleet) {
		f.do(func() { f.powerOff("a"); f.deleteNode("a") })
		f.undisturbed(3 * time.Minute)
	})
}

func TestANodeThatRegistersAgainInTimeKeepsItsVolumes(t *testing.T) {
	withStandby(t, "abc", fenced+" onNodeLoss=recreate", func(f *fleet) {
		f.do(func() { f.reboot("a", 45*time.Second); f.deleteNode("a") })
		f.undisturbed(3 * time.Minute)
		f.runsWithin(0, "a")
	})
}

func TestANewMachineIsNotTakenForTheOneWhoseNameItHas(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.do(func() { f.powerOff("a"); f.deleteNode("a") })
		time.Sleep(20 * time.Second)
		f.do(func() { f.replaceMachine("a") })
		f.runsWithin(150*time.Second, "b")
		f.checkStatedLoss()
		f.protected(time.Minute)
	})
}

func TestACordonMovesNothing(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.do(func() { f.cordon("a", true) })
		f.neverStops(2 * time.Minute)
	})
}

func TestADrainIsHeldUntilTheMachineCanBeRemoved(t *testing.T) {
	for _, settings := range []string{"onDrain=move", fenced, auto} {
		setup{nodes: "ab", settings: settings}.run(t, func(f *fleet) {
			time.Sleep(20 * time.Second)
			var over func() bool
			f.do(func() {
				f.partition("a", 20*time.Second, "b") // so that the move takes longer than the pod does to stop
				over = f.drain("a")
			})
			f.within(time.Minute, "the drain", over)
			f.do(func() { f.powerOff("a"); f.deleteNode("a") })
			f.runsWithin(5*time.Second, "b")
			f.within(0, "a move that loses nothing", func() bool { return f.failovers == 0 })
		})
	}
}

func TestADrainForARebootLeavesTheVolumeAndDoesNotHang(t *testing.T) {
	for nodes, settings := range map[string]string{"ab": "", "a": "onDrain=move"} {
		setup{nodes: nodes, settings: settings}.run(t, func(f *fleet) {
			var over func() bool
			f.do(func() { over = f.drain("a") })
			f.within(15*time.Second, "the drain", over)
			f.do(func() { f.reboot("a", time.Minute) })
			f.undisturbed(70 * time.Second)
			f.do(func() { f.cordon("a", false) })
			f.runsWithin(5*time.Second, "a")
		})
	}
}

func TestAMoveThatGetsNowhereLetsTheDrainGoOn(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		var over func() bool
		f.do(func() { f.partition("a", 4*time.Minute, "b"); over = f.drain("a") })
		f.within(3*time.Minute, "the drain", over)
		f.runsWithin(3*time.Minute, "b")
	})
}

func TestTheAutoscalerIsKeptFromNodesWithCopies(t *testing.T) {
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.do(func() {
			for name, node := range f.nodes {
				if marked := node.Annotations[volume.DriverName+"/keeps-node"] != ""; marked != (name != "c") {
					f.t.Errorf("node %s has %v", name, node.Annotations)
				}
			}
		})
	})
}
