"""Request records and spans, and the statistics that are made from them while a run goes on."""
