"""Spans, meters and timelines. Nothing here touches a call until it is switched on."""
