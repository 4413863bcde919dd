"""What the selection engines of both backends share."""
