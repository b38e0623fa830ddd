"""Plans and admits env groups, manages their guests, and multiplexes requests to them."""
