/** Prints a line once it runs, and waits. */
class Idle {
    public static void main(String[] arguments) throws InterruptedException {
        System.out.println("started");
        Thread.sleep(Long.MAX_VALUE);
    }
}
