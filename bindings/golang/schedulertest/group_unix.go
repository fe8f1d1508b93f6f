//go:build unix

package schedulertest

import (
	"os/exec"
	"syscall"
)

// giveOwnGroup lets killGroup reach a server behind a wrapper such as uvx, which cannot pass on
// SIGKILL. The group is a session too, so that a prompt for a password fails and does not hang.
func giveOwnGroup(command *exec.Cmd) { command.SysProcAttr = &syscall.SysProcAttr{Setsid: true} }

func killGroup(command *exec.Cmd) { syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
