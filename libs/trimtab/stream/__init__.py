"""The processor interface and its three drivers: Kafka, embedded and replay."""
