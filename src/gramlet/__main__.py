from gramlet._cli import main

main()
