"""From events to messages: loading handlers, routing to them, and finishing their output."""
