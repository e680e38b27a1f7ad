"""What the sinks for search engines share: settings, routing, ids and the order of writes."""
