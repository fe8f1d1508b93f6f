"""The gRPC front end. It only translates between messages and the worker's plain values."""
