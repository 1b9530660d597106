"""BatchDedup: gives every submitted block an address, and every new block one owner."""
