"""What a caller passes in, checked and put into the form that the rest of the client uses."""
