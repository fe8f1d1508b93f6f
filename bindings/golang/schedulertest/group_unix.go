//go:build unix

package schedulertest

import (
	"os/exec"
	"syscall"
)

// giveOwnGroup lets killGroup reach a server behind a wrapper such as uvx, which cannot pass on
// SIGKILL.
func giveOwnGroup(command *exec.Cmd) { command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} }

func killGroup(command *exec.Cmd) { syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
