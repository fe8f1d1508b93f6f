package admin

import (
	"context"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// A PauseMode says what [Client.Pause] does with the requests that are open.
type PauseMode string

const (
	// Abort ends the open requests with the finish reason "abort".
	Abort PauseMode = "abort"
	// Retract sends the open requests back to the queue and drops their KV cache. After [Client.Resume] it
	// is computed again, with the weights that are served by then.
	Retract PauseMode = "retract"
	// InPlace holds the open requests where they are. They keep their KV cache, even if the weights
	// change.
	InPlace PauseMode = "in_place"
)

// Pause stops the worker from computing, and returns after its last step. New requests wait until
// [Client.Resume].
func (c *Client) Pause(ctx context.Context, mode PauseMode) error {
	_, err := c.stub.Pause(ctx, &adminpb.PauseRequest{Mode: string(mode)})
	return explain(err)
}

// Resume lets a worker compute again after [Client.Pause]. It does nothing to one that is not paused.
func (c *Client) Resume(ctx context.Context) error {
	_, err := c.stub.Resume(ctx, &adminpb.ResumeRequest{})
	return explain(err)
}

// AbortAll ends every open request with the finish reason "abort".
func (c *Client) AbortAll(ctx context.Context) error {
	_, err := c.stub.AbortAll(ctx, &adminpb.AbortAllRequest{})
	return explain(err)
}

// SetWeightVersion renames the present weights, and returns the name. The prefix cache stays. A
// version is 1 to 128 printable ASCII characters, with no comma and no space at either end.
func (c *Client) SetWeightVersion(ctx context.Context, version string) (string, error) {
	reply, err := c.stub.SetWeightVersion(ctx, &adminpb.SetWeightVersionRequest{Version: version})
	return reply.GetVersion(), explain(err)
}

// UpdateWeightsFromFolder replaces all weights with those of a checkpoint on the server's machine,
// within its --allowed-path. They change between two steps or not at all, and the prefix cache is
// emptied. It returns their version. If version is empty, the server counts: "1", "2" and so on.
func (c *Client) UpdateWeightsFromFolder(ctx context.Context, path, version string) (string, error) {
	reply, err := c.stub.UpdateWeightsFromFolder(ctx, &adminpb.UpdateWeightsFromFolderRequest{Path: path, Version: version})
	return reply.GetVersion(), explain(err)
}

// WeightsChecksum returns a SHA-256, in hex, that depends on all weights' values but not on their
// types. Workers with equal checksums serve the same weights.
func (c *Client) WeightsChecksum(ctx context.Context) (string, error) {
	reply, err := c.stub.GetWeightsChecksum(ctx, &adminpb.GetWeightsChecksumRequest{})
	return reply.GetSha256(), explain(err)
}

// A State is a worker's queues, memory and weights, read between two steps of its model.
type State struct {
	// Running counts the samples that are being computed.
	Running int
	// Waiting counts the samples that wait for a place to run.
	Waiting int
	// Retracted counts the waiting samples that have run before.
	Retracted int
	// Preparing counts the requests whose grammar, images or KV are being prepared.
	Preparing int
	// PageSize is the number of tokens in a KV page.
	PageSize int
	// TotalPages is the size of the KV pool.
	TotalPages int
	// UsedPages counts the pages that requests hold.
	UsedPages int
	// CachedPages counts the pages in the prefix cache, held or not.
	CachedPages int
	// Steps counts the model's steps since the start.
	Steps int
	// IsPaused is true from [Client.Pause] until [Client.Resume] or [Client.Reset].
	IsPaused bool
	// WeightsReleased is true while a trainer has had the worker give up its weights' memory.
	WeightsReleased bool
	// KVCacheReleased is true while a trainer has had the worker give up its KV pool.
	KVCacheReleased bool
	// WeightVersion names the weights that are served. It is "default" at first.
	WeightVersion string
}

// State returns the worker's queues, pages and weight version.
func (c *Client) State(ctx context.Context) (State, error) {
	s, err := c.stub.GetState(ctx, &adminpb.GetStateRequest{})
	if err != nil {
		return State{}, explain(err)
	}
	return State{
		Running: int(s.Running), Waiting: int(s.Waiting), Retracted: int(s.Retracted), Preparing: int(s.Preparing),
		PageSize: int(s.PageSize), TotalPages: int(s.TotalPages), UsedPages: int(s.UsedPages), CachedPages: int(s.CachedPages),
		Steps: int(s.Steps), IsPaused: s.IsPaused, WeightsReleased: s.WeightsReleased, KVCacheReleased: s.KvCacheReleased,
		WeightVersion: s.WeightVersion,
	}, nil
}
