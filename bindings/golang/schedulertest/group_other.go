//go:build !unix

package schedulertest

import "os/exec"

// Without process groups, a server behind a wrapper ends when its input closes.
func giveOwnGroup(*exec.Cmd) {}

func killGroup(command *exec.Cmd) { command.Process.Kill() }
