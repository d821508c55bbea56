"""`v2xnet`: one network that every link runs, for any number of links and bands."""
