"""What a terminal shows and takes: messages, replies, chats and pictures."""
