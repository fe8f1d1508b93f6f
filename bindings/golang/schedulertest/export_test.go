package schedulertest

// Attach lets subtests share a worker, and yet fail by themselves.
var Attach = attach
