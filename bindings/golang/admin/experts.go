package admin

import (
	"context"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// StartExpertRecord begins a new record of how many tokens each expert gets in each step. The worker
// needs --expert-distribution-recorder-mode.
func (c *Client) StartExpertRecord(ctx context.Context) error {
	_, err := c.stub.StartExpertRecord(ctx, &adminpb.ExpertRecordRequest{})
	return explain(err)
}

// StopExpertRecord adds no more steps to the record.
func (c *Client) StopExpertRecord(ctx context.Context) error {
	_, err := c.stub.StopExpertRecord(ctx, &adminpb.ExpertRecordRequest{})
	return explain(err)
}

// DumpExpertRecord moves the record to a file on the worker's machine, and returns its path.
func (c *Client) DumpExpertRecord(ctx context.Context) (string, error) {
	reply, err := c.stub.DumpExpertRecord(ctx, &adminpb.ExpertRecordRequest{})
	return reply.GetPath(), explain(err)
}
