"""The protocols whose schemas the smg project publishes. They share many messages."""
