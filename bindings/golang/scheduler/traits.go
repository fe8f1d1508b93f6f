package scheduler

import (
	"context"
	"fmt"
	"slices"
)

// traits say how one server differs from others of its protocol, by its own account. They never
// change, so goroutines share them.
type traits struct {
	extensions []string
	flags      map[string]any
}

// checkTraits runs check on the server's traits. It asks again before it refuses, because the server
// may have been replaced since it was last asked.
func (c *Client) checkTraits(ctx context.Context, l *link, check func(known *traits, isFresh bool) error) error {
	if known := c.traits.Load(); known != nil && check(known, false) == nil {
		return nil
	}
	info, err := l.codec.serverInfo(ctx, l)
	if err != nil && !isMissing(err) {
		return err
	}
	learnt, err := l.codec.traits(ctx, l, info)
	if err != nil {
		return err
	}
	c.traits.Store(learnt)
	return check(learnt, true)
}

// requireExtensions refuses a used option whose extension the server does not announce.
func (c *Client) requireExtensions(ctx context.Context, l *link, used optionSet) error {
	if l.checkAnnounced(used, nil) == nil {
		return nil
	}
	return c.checkTraits(ctx, l, func(known *traits, _ bool) error { return l.checkAnnounced(used, known.extensions) })
}

// fitToEngine refuses what SGLang's own engine cannot take, and turns an adapter's name into its id.
func (c *Client) fitToEngine(ctx context.Context, l *link, r *Request) error {
	if err := l.checkForEngine(r); err != nil || !r.dependsOnFlags() {
		return err
	}
	return c.checkTraits(ctx, l, func(known *traits, isFresh bool) error {
		ids := adapterIDs(known.flags)
		if err := l.checkFlags(r, known.flags); err != nil || r.LoRAID == "" || ids == nil {
			return err
		}
		// Only a fresh answer will do, since an id may change at a restart and then be fatal.
		id, isKnown := ids[r.LoRAID]
		if !isKnown || !isFresh {
			return l.unsupported("LoRAID", fmt.Sprintf("its --lora-paths has no adapter %q", r.LoRAID))
		}
		r.LoRAID = id
		return nil
	})
}

func (l *link) checkAnnounced(used optionSet, announced []string) error {
	for _, each := range l.Extensions {
		if used[each.Option] && !slices.Contains(announced, each.Name) {
			return l.unsupported(each.Option, "GetServerInfo does not offer "+each.Name)
		}
	}
	return nil
}
