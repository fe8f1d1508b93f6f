package scheduler

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const readsImages = "image_data"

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
	return []extension{{option: "Images", name: readsImages}}
}

// require asks again before it refuses, so that a refusal does not outlive the server it was for.
func (c *Client) require(ctx context.Context, l *link, needed []extension) error {
	if l.checkListed(needed, valueOr(c.extensions.Load(), nil)) == nil {
		return nil
	}
	info, err := c.ServerInfo(ctx)
	if err != nil && status.Code(err) != codes.Unimplemented {
		return err
	}
	// This is how vLLM says that it reads images.
	if processor, _ := info.ServerArgs["mm_processor"].(string); l.protocol == VLLM && processor != "" {
		info.Extensions = append(info.Extensions, readsImages)
	}
	c.extensions.Store(&info.Extensions)
	return l.checkListed(needed, info.Extensions)
}

func (d *dialect) checkListed(needed []extension, listed []string) error {
	for _, each := range needed {
		if !slices.Contains(listed, each.name) {
			return d.unsupported(each.option, "GetServerInfo does not offer "+each.name)
		}
	}
	return nil
}
