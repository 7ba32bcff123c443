#include <iostream>

int compiled_architecture();

int main() { std::cout << compiled_architecture() << " " << GREETING; }
