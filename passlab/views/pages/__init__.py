"""What each kind of object shows, and how it answers clicks. No page needs Jupyter."""
