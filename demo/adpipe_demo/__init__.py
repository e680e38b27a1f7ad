"""`adpipe demo`: the whole job on real servers, with nothing to set up."""
