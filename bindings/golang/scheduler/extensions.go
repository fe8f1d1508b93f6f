package scheduler

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// requireExtensions refuses a used option whose extension the server does not announce. It asks
// again before it refuses, because the server may have been replaced since it was last asked.
func (c *Client) requireExtensions(ctx context.Context, l *link, used optionSet) error {
	if l.checkAnnounced(used, valueOr(c.extensions.Load(), nil)) == nil {
		return nil
	}
	info, err := l.codec.serverInfo(ctx, l)
	if err != nil && status.Code(err) != codes.Unimplemented {
		return err
	}
	announced := l.codec.extensions(info)
	c.extensions.Store(&announced)
	return l.checkAnnounced(used, announced)
}

func (l *link) checkAnnounced(used optionSet, announced []string) error {
	for _, each := range l.Extensions {
		if used[each.Option] && !slices.Contains(announced, each.Name) {
			return l.unsupported(each.Option, "GetServerInfo does not offer "+each.Name)
		}
	}
	return nil
}
