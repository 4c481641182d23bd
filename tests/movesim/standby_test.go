package movesim

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	fenced = "standby=30s"
	auto   = "standby=30s failover=auto"
)

// withStandby begins once the pod on a has a standby on b, and some rounds have run.
func withStandby(t *testing.T, nodes, settings string, story func(*fleet)) {
	t.Helper()
	setup{nodes: nodes, settings: settings, seed: 1, before: func(f *fleet) {
		f.cordon("c", true)
	}}.run(t, func(f *fleet) {
		f.protected(10 * time.Second)
		f.do(func() { f.cordon("c", false) })
		time.Sleep(40 * time.Second)
		story(f)
	})
}

func (f *fleet) cutPowerAndTaint(name string) { f.do(func() { f.powerOff(name); f.taint(name) }) }

// copiesOn needs the world's lock, as do the next two.
func (f *fleet) copiesOn(node string) []*stored {
	return slices.DeleteFunc(slices.Collect(maps.Values(f.data)), func(v *stored) bool { return v.node != node })
}

func (f *fleet) keptForEverOnA() bool {
	return len(slices.DeleteFunc(slices.Clone(f.trash), func(v *stored) bool {
		return v.node != "a" || !v.Diverged
	})) == len(claimNames)
}

func (f *fleet) committed() *v1alpha1.VolumeMove {
	for _, m := range f.volumeMoves {
		if m.Status.Committed() {
			return m
		}
	}
	return &v1alpha1.VolumeMove{}
}

// checkStatedLoss lets it fall short by no more than the second to which the instant is rounded.
func (f *fleet) checkStatedLoss() {
	f.do(func() {
		m := f.committed()
		last := f.ledger[f.replaced[m.Status.Volumes[0].Source].records].at.Add(f.machines[m.Spec.To].offset)
		lost, stated := last.Sub(m.Status.Instant.Time), time.Duration(m.Status.LossSeconds)*time.Second
		if lost > stated+time.Second || stated > lost+2*missedRenewal {
			f.t.Errorf("it has lost %s, and states %s", lost, stated)
		}
	})
}

func TestAPowerCutAtAnyStepOfARoundLeavesOneWholeGeneration(t *testing.T) {
	for _, victims := range [][]string{{"a"}, {"b"}, {"a", "b"}} {
		for step := 1; step <= 6; step++ { // each of two standbys takes its journal, begins to apply it, and ends
			setup{nodes: "ab", settings: "standby=5s maxDataLoss=1h"}.run(t, func(f *fleet) {
				f.protected(10 * time.Second)
				steps := 0
				f.do(func() {
					f.afterWrite = func() {
						if steps > 0 || slices.ContainsFunc(f.copiesOn("b"), isInRound) {
							if steps++; steps == step {
								for _, name := range victims {
									f.powerOff(name)
								}
							}
						}
					}
				})
				f.within(time.Minute, "the power cut", func() bool { return steps >= step })
				f.cutPowerAndTaint("a")
				f.do(func() { f.powerOn("b") })
				f.runsWithin(15*time.Second, "b")
			})
		}
	}
}

func isInRound(v *stored) bool { return v.Standby != nil && v.Standby.Next != nil }

func TestATaintFailsOverWithin15Seconds(t *testing.T) {
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.cutPowerAndTaint("a")
		f.runsWithin(15*time.Second, "b")
		f.hears(volume.EventFailedOver, "are lost")
		f.checkStatedLoss()
		if node := f.protected(time.Minute); node != "c" {
			f.t.Errorf("the new standby is on %s", node)
		}
	})
}

func TestUnderAutoAPowerCutFailsOverWithin90Seconds(t *testing.T) {
	for _, settings := range []string{auto, "standby=5s failover=auto"} {
		withStandby(t, "ab", settings, func(f *fleet) {
			f.do(func() { f.powerOff("a") })
			f.runsWithin(90*time.Second, "b")
			f.checkStatedLoss()
		})
	}
}

func TestAFailoverMeetsItsTimeIfTheControllerDiesWithTheNode(t *testing.T) {
	withStandby(t, "abc", auto, func(f *fleet) {
		f.do(func() { f.powerOff("a"); f.kill(controller, notReadyAfter+15*time.Second) })
		f.runsWithin(90*time.Second, "b")
	})
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.do(func() { f.kill(controller, 8*time.Second) })
		f.cutPowerAndTaint("a")
		f.runsWithin(15*time.Second, "b")
	})
}

func TestWithoutAutoASilentNodeIsWaitedFor(t *testing.T) {
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.do(func() { f.isolate("a", forever) })
		f.neverStops(4 * time.Minute)
	})
}

func TestARebootFailsNothingOver(t *testing.T) {
	for settings, length := range map[string]time.Duration{fenced: 3 * time.Minute, auto: 45 * time.Second} {
		withStandby(t, "abc", settings, func(f *fleet) {
			f.do(func() { f.reboot("a", length) })
			f.undisturbed(length + 5*time.Second)
			f.runsWithin(0, "a")
			f.neverStops(90 * time.Second)
		})
	}
}

func TestAnAPIServerThatIsAwayForTenMinutesStopsNoPod(t *testing.T) {
	withStandby(t, "abc", auto, func(f *fleet) {
		f.do(func() { f.stopAPI(10 * time.Minute) })
		f.neverStops(9 * time.Minute)
		f.protected(0)
		f.neverStops(3 * time.Minute)
	})
}

func TestUnderAutoOneLostLinkStopsNoPod(t *testing.T) {
	for name, fault := range map[string]func(*fleet){
		"to the API server":    func(f *fleet) { f.partition("a", forever, apiServer) },
		"to the standby":       func(f *fleet) { f.partition("a", forever, "b") },
		"from the standby":     func(f *fleet) { f.drop("b", "a", forever) },
		"the standby's power":  func(f *fleet) { f.powerOff("b") },
		"a driver that is hit": func(f *fleet) { f.powerOff("b"); f.kill("a", 5*time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			withStandby(t, "abc", auto, func(f *fleet) {
				f.do(func() { fault(f) })
				f.neverStops(150 * time.Second)
			})
		})
	}
}

func TestUnderAutoANodeThatIsCutOffStopsBeforeItsStandbyServes(t *testing.T) {
	for _, driverDies := range []bool{false, true} {
		withStandby(t, "ab", auto, func(f *fleet) {
			f.do(func() {
				if f.isolate("a", 2*time.Minute); driverDies {
					f.kill("a", 3*time.Minute)
				}
			})
			f.neverStops(v1alpha1.PermitLength - 2*v1alpha1.PingInterval)
			f.runsWithin(time.Minute, "b")
			f.within(3*time.Minute, "the old copies in the trash", f.keptForEverOnA)
		})
	}
}

func TestANodeThatReturnsDuringAFailoverStaysFrozenUntilThatIsUndone(t *testing.T) {
	withStandby(t, "ab", auto, func(f *fleet) {
		f.do(func() {
			f.isolate("a", 75*time.Second)
			f.afterWrite = func() {
				if f.standbyOn("b", f.named("data").ID) == nil {
					f.afterWrite = func() {}
					f.kill(controller, time.Minute)
				}
			}
		})
		f.hears(volume.EventFailingOver)
		f.runsWithin(90*time.Second, "a")
		f.protected(30 * time.Second)
	})
}

func TestPodsThatWereFrozenForNothingRunAgain(t *testing.T) {
	withStandby(t, "ab", auto, func(f *fleet) {
		f.do(func() { f.stopAPI(2 * time.Minute); f.partition("a", forever, "b") })
		if gap := f.undisturbed(150 * time.Second); gap < time.Minute {
			f.t.Errorf("the pod stood still for only %s", gap)
		}
		f.runsWithin(0, "a")
		f.hears(volume.EventWritersStopped)
	})
}

// The standby has counted the silence since before the primary's first permit.
func TestAGuardThatBeginsOnASilentNodeIsNotTrustedEarly(t *testing.T) {
	withStandby(t, "abc", "standby=1m", func(f *fleet) {
		f.do(func() {
			f.kill("a", 2*time.Minute)
			f.set("failover=auto")
		})
		time.Sleep(50 * time.Second)
		f.do(func() { f.stopKubelet("a", forever); f.partition("a", forever, "b") })
		f.runsWithin(3*time.Minute, "b")
	})
}

func TestAnUpgradeOfTheDriverFreezesNothing(t *testing.T) {
	withStandby(t, "abc", auto, func(f *fleet) {
		f.do(func() { f.upgrade("a", 3*time.Minute) })
		f.neverStops(200 * time.Second)
		f.do(func() { f.powerOff("a") })
		f.runsWithin(90*time.Second, "b")
	})
}

func TestTheOldNodeReturnsAndBecomesTheStandby(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.cutPowerAndTaint("a")
		f.runsWithin(15*time.Second, "b")
		f.hears(volume.EventUnprotected)
		f.do(func() { f.powerOn("a"); f.untaint("a") })
		f.neverStops(30 * time.Second)
		f.protected(0)
		f.within(0, "the old copies in the trash", f.keptForEverOnA)
		f.hears(volume.EventOldCopyKept)
		f.cutPowerAndTaint("b")
		f.runsWithin(15*time.Second, "a")
	})
}

func TestANodeThatReturnsBeforeItsPVsAreReplacedMountsNothing(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.do(func() {
			f.afterWrite = func() {
				if f.committed().Name != "" {
					f.afterWrite = func() {}
					f.kill(controller, time.Minute)
					f.removePod()
				}
			}
		})
		f.cutPowerAndTaint("a")
		f.within(15*time.Second, "the commit", func() bool { return f.failovers > 0 })
		f.do(func() { f.machines["a"].movesLag = 5 * time.Second; f.powerOn("a"); f.untaint("a") })
		f.runsWithin(90*time.Second, "b")
	})
}

func TestATaintOnANodeThatIsHeardLosesNothing(t *testing.T) {
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.do(func() { f.taint("a") })
		f.runsWithin(time.Minute, "b")
		f.within(0, "a switch-over", func() bool { return f.failovers == 0 })
	})
}

func TestAFalseTaintLeavesWhatTheOldNodeWroteInItsTrash(t *testing.T) {
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.do(func() { f.isolate("a", time.Minute); f.taint("a"); f.stopKubelet("a", 90*time.Second) })
		f.runsWithin(15*time.Second, "b")
		f.within(time.Minute, "a's driver to kill the pod", func() bool { return f.writing(f.machines["a"]) == nil })
		f.within(2*time.Minute, "the old copies in the trash", f.keptForEverOnA)
		f.runsWithin(0, "b")
	})
}

func TestACopyOlderThanMaxDataLossIsNotPromoted(t *testing.T) {
	withStandby(t, "abc", auto+" maxDataLoss=1m", func(f *fleet) {
		f.do(func() { f.partition("a", forever, "b") })
		time.Sleep(90 * time.Second)
		f.do(func() { f.powerOff("a") })
		f.undisturbed(2 * time.Minute)
		f.hears(volume.EventNotFailedOver, "--force")
	})
}

func TestTheLossCountsForAsLongAsTheNodeRanUnheard(t *testing.T) {
	withStandby(t, "abc", fenced, func(f *fleet) {
		f.do(func() { f.partition("a", forever, "b") })
		time.Sleep(2 * time.Minute)
		f.cutPowerAndTaint("a")
		f.runsWithin(15*time.Second, "b")
		f.checkStatedLoss()
	})
}

func TestALostRequestAddsNothingToTheLossOfANodeThatIsLongDead(t *testing.T) {
	withStandby(t, "abc", "standby=5s", func(f *fleet) {
		f.do(func() { f.powerOff("a") })
		time.Sleep(2 * time.Minute)
		f.do(func() { f.partition("b", 5*time.Second, apiServer) })
		time.Sleep(10 * time.Second)
		f.do(func() { f.taint("a") })
		f.runsWithin(15*time.Second, "b")
		f.checkStatedLoss()
	})
}

func TestTheLossCountsANodeThatWasBackWhileTheStandbyWasCutOff(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.do(func() { f.reboot("a", 65*time.Second) })
		time.Sleep(time.Minute)
		f.do(func() { f.isolate("b", time.Minute) })
		time.Sleep(50 * time.Second)
		f.cutPowerAndTaint("a")
		f.runsWithin(time.Minute, "b")
		f.checkStatedLoss()
	})
}

func TestAClaimThatAsksForNothingSharesItsSiblingsStandby(t *testing.T) {
	setup{nodes: "abc", settings: fenced, before: func(f *fleet) {
		f.claims["log"].Annotations = nil
	}}.run(t, func(f *fleet) {
		node := f.protected(10 * time.Second)
		f.cutPowerAndTaint("a")
		f.runsWithin(15*time.Second, node)
	})
}

func TestTheStandbyIsWhereThePodCanRun(t *testing.T) {
	setup{nodes: "abc", settings: fenced, before: func(f *fleet) {
		f.selector, f.nodes["c"].Labels["rack"] = map[string]string{"rack": "a"}, "a"
		f.controlPlane()
	}}.run(t, func(f *fleet) {
		if node := f.protected(10 * time.Second); node != "c" {
			f.t.Errorf("the standby is on %s", node)
		}
	})
}

func TestAVolumeWithNoPlaceForAStandbyWorksAndSaysSo(t *testing.T) {
	for _, nodes := range []string{"a", "ab"} {
		setup{nodes: nodes, settings: auto, before: func(f *fleet) {
			f.machines[nodes[len(nodes)-1:]].full = true
		}}.run(t, func(f *fleet) {
			f.neverStops(time.Minute)
			f.hears(volume.EventUnprotected)
		})
	}
}

func TestALostStandbyIsMadeAgainElsewhere(t *testing.T) {
	withStandby(t, "abc", auto, func(f *fleet) {
		f.do(func() { f.reboot("b", 7*time.Minute) })
		f.neverStops(7 * time.Minute)
		if node := f.protected(0); node != "c" {
			f.t.Errorf("the standby is on %s", node)
		}
		f.within(time.Minute, "b to give up its copies", func() bool { return len(f.copiesOn("b")) == 0 })
	})
}

func TestAStandbyGrowsOnceItsNodeIsBack(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.do(func() {
			f.reboot("b", time.Minute)
			f.named("data").Size = 2 << 30
		})
		f.within(90*time.Second, "the growth", func() bool {
			return f.standbyOn("b", f.named("data").ID).Size == 2<<30
		})
	})
}

func TestTheStandbyOfADeletedClaimGoesOnceItsNodeIsBack(t *testing.T) {
	withStandby(t, "ab", auto, func(f *fleet) {
		f.do(func() {
			f.reboot("b", time.Minute)
			f.scaledDown = true
			f.evict(f.pods[podName])
		})
		f.within(5*time.Second, "the pod to go", func() bool { return len(f.pods) == 0 })
		f.do(func() { f.claims.remove(f.world, claimNames...) })
		f.within(90*time.Second, "all copies to go", func() bool { return len(f.data) == 0 })
	})
}

func TestADiskThatGoesOfflineIsALostCopy(t *testing.T) {
	withStandby(t, "abc", "standby=5s", func(f *fleet) {
		f.do(func() { f.loseDisk("a", 3*time.Minute) })
		f.runsWithin(150*time.Second, "b")
		f.checkStatedLoss()
		f.within(2*time.Minute, "the old copies in the trash", f.keptForEverOnA)
	})
}

func TestPodsStayStoppedIfTheirDiskReturnsWhileTheNodeIsCutOff(t *testing.T) {
	withStandby(t, "ab", fenced, func(f *fleet) {
		f.do(func() {
			f.loseDisk("a", 150*time.Second)
			f.afterWrite = func() {
				if f.committed().Name != "" {
					f.afterWrite = func() {}
					f.isolate("a", 2*time.Minute)
				}
			}
		})
		f.within(6*time.Minute, "the old copies in the trash", f.keptForEverOnA)
	})
}

func TestADriverThatStartsWithoutItsDiskOrTheClusterThawsNothing(t *testing.T) {
	withStandby(t, "ab", auto, func(f *fleet) {
		f.do(func() { f.isolate("a", 3*time.Minute); f.loseDisk("a", 2*time.Minute); f.kill("a", time.Minute) })
		f.within(4*time.Minute, "the old copies in the trash", f.keptForEverOnA)
	})
}

func TestADiskThatIsBackUnseenIsNotFailedOver(t *testing.T) {
	for _, cutOff := range []time.Duration{0, 2 * time.Minute} {
		withStandby(t, "abc", fenced, func(f *fleet) {
			f.do(func() { f.loseDisk("a", 20*time.Second) })
			time.Sleep(10 * time.Second)
			f.do(func() { f.kill("a", 3*time.Minute) })
			f.hears(volume.EventFailingOver)
			f.do(func() { f.isolate("a", cutOff) })
			f.recovers()
			f.runsWithin(0, "a")
		})
	}
}

func TestASwitchOverLosesNothingAndTakesUnder5Seconds(t *testing.T) {
	withStandby(t, "ab", auto, func(f *fleet) {
		for _, way := range [][2]string{{"a", "b"}, {"b", "a"}} {
			var first int
			f.do(func() { first = len(f.ledger) - 1 })
			f.begin(f.spec(way[0], way[1]))
			f.runsWithin(10*time.Second, way[1])
			f.protected(30 * time.Second)
			f.do(func() {
				if gap := f.longestGap(first); gap > 2500*time.Millisecond { // a real pod needs the rest to start
					f.t.Errorf("the pod stood still for %s", gap)
				}
			})
		}
		f.within(5*time.Second, "the reports to go", func() bool {
			return len(f.statuses["a"].Status.Moves)+len(f.statuses["b"].Status.Moves) == 0
		})
	})
}

func TestNodesWhoseRoundsGoWellMakeNoRequest(t *testing.T) {
	withStandby(t, "abc", auto, func(f *fleet) {
		f.do(func() { clear(f.requests) })
		time.Sleep(2 * time.Minute)
		f.do(func() {
			if f.requests["a"]+f.requests["b"]+f.requests["c"] > 0 {
				f.t.Errorf("the requests are %v", f.requests)
			}
		})
	})
}
