package scheduler

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// An extension is something that a server ignores silently unless GetServerInfo lists its name.
type extension struct {
	option string // the field of Request that needs it
	name   string // also its key in custom_params, if it has a value
	value  any
}

// customExtensions returns those that travel in custom_params.
func (r *Request) customExtensions() (used []extension) {
	if r.Seed != nil {
		used = append(used, extension{"Seed", "sampling_seed", *r.Seed})
	}
	if r.Priority != 0 {
		used = append(used, extension{"Priority", "priority", r.Priority})
	}
	if r.CacheSalt != "" {
		used = append(used, extension{"CacheSalt", "cache_salt", r.CacheSalt})
	}
	return used
}

func imageExtension(images []Image) []extension {
	if len(images) == 0 {
		return nil
	}
	return []extension{{option: "Images", name: "image_data"}}
}

// require asks again before it refuses, so that a refusal does not outlive the server it was for.
func (c *Client) require(ctx context.Context, needed []extension) error {
	if checkListed(needed, valueOr(c.extensions.Load(), nil)) == nil {
		return nil
	}
	info, err := c.ServerInfo(ctx)
	if err != nil && status.Code(err) != codes.Unimplemented {
		return err
	}
	c.extensions.Store(&info.Extensions)
	return checkListed(needed, info.Extensions)
}

func checkListed(needed []extension, listed []string) error {
	for _, each := range needed {
		if !slices.Contains(listed, each.name) {
			return &UnsupportedError{Option: each.option, Reason: "it does not list the " + each.name + " extension"}
		}
	}
	return nil
}
