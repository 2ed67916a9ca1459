"""The reading and writing of messages: MessagePack, JSON, and the formats that have schemas."""
