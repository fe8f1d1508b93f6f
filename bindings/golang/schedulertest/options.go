package schedulertest

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Options describe a server for [StartWith] or [FakeWith]. The zero value is one plain worker.
type Options struct {
	// Flags are those of sglang-ref-server, as in {"--workers", "2"}.
	Flags []string
	// ClientTLS is what [Server.Client] and [Server.Admin] connect with. Set it exactly when Flags
	// has --tls-cert.
	ClientTLS *tls.Config
	// StartTimeout limits the wait for the real server to be installed, and to get ready. The
	// default is five minutes, since a model may have to be read from a slow disk.
	StartTimeout time.Duration
	// StopGrace is how long [Server.Stop] lets open calls finish. The default is one second.
	StopGrace time.Duration
}

// checked returns the options with their defaults, and the number of workers.
func (o Options) checked() (Options, int, error) {
	given := flags(o.Flags)
	switch hasCert := given.value("--tls-cert") != ""; {
	case hasCert && o.ClientTLS == nil:
		return o, 0, errors.New("--tls-cert needs Options.ClientTLS, for the server's own clients: use StartWith or FakeWith")
	case !hasCert && o.ClientTLS != nil:
		return o, 0, errors.New("ClientTLS needs --tls-cert and --tls-key among the flags")
	case o.StartTimeout < 0 || o.StopGrace < 0:
		return o, 0, errors.New("StartTimeout and StopGrace must not be negative")
	}
	workers, err := strconv.Atoi(cmp.Or(given.value("--workers"), "1"))
	if err != nil || workers < 1 {
		return o, 0, fmt.Errorf("--workers must be a whole number from 1, got %q", given.value("--workers"))
	}
	o.StartTimeout, o.StopGrace = cmp.Or(o.StartTimeout, 5*time.Minute), cmp.Or(o.StopGrace, time.Second)
	return o, workers, nil
}

// flags is a command line, in which a value follows its flag or is joined to it by "=".
type flags []string

// cut returns the flag's last value, which is the one that counts, and the line without that flag.
func (f flags) cut(name string) (value string, rest flags) {
	for i := 0; i < len(f); i++ {
		if joined, ok := strings.CutPrefix(f[i], name+"="); ok {
			value = joined
		} else if f[i] == name && i+1 < len(f) {
			i++
			value = f[i]
		} else {
			rest = append(rest, f[i])
		}
	}
	return value, rest
}

func (f flags) value(name string) string {
	value, _ := f.cut(name)
	return value
}

func (f flags) hasSwitch(name string) bool { return slices.Contains(f, name) }
