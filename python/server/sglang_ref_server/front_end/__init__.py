"""What the gRPC and HTTP front ends share. Nothing here knows either transport."""
