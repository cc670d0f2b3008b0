"""What a user would run without tgplug."""
