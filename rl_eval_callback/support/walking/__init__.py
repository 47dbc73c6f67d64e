"""Walk what an object holds, and tell which part of that its code names."""
