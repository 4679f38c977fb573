"""The functions and objects that users hold. They check arguments, and call the layers below."""
