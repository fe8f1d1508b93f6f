package fakeworker

import (
	"cmp"
	"errors"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

func (w *worker) Generate(request *sglangpb.GenerateRequest, stream sglangpb.SglangScheduler_GenerateServer) error {
	c := &scriptedCall{openCall: openCall{w: w, ctx: stream.Context()}, request: request, stream: stream}
	if err := c.admit(describe(c.ctx, "Generate", request), c.check); err != nil {
		return err
	}
	end := c.run()
	if end.outcome != "" {
		c.record(end)
	}
	if end.err == errDrop {
		return c.drop()
	}
	return end.err
}

func (c *scriptedCall) check() error {
	if c.w.config.IsEmbedding {
		return errors.New("the worker only embeds, since it was started with --is-embedding")
	}
	return cmp.Or(checkRequest(c.request), checkSupported(c.request, len(c.rule.Outputs) > 0 || hasMarkup(c.rule)))
}
