"""The Kafka driver: Faust for group membership and `metrics`, aiokafka to produce and to read other topics."""
